//! The public API, on fabrics of the tests' own. Every transfer has its bytes checked.

/// Asserts that a call was refused with an error that matches, and gives what it handed back.
macro_rules! rejected {
    ($call:expr, $error:pat $(, $words:literal)?) => {{
        let rejected = $call.expect_err("the call should be refused");
        $(assert!(rejected.to_string().contains($words), "{rejected}");)?
        assert!(matches!(rejected.error, $error), "{:?}", rejected.error);
        rejected.value
    }};
}

/// The same for a call that hands nothing back.
macro_rules! refused {
    ($call:expr, $error:pat $(, $words:literal)?) => {{
        let error = $call.expect_err("the call should be refused");
        $(assert!(error.to_string().contains($words), "{error}");)?
        assert!(matches!(error, $error), "{error:?}");
    }};
}

/// Asserts that a peer's access failed, and for a reason that matches if the card gives reasons.
macro_rules! denied {
    ($attempt:expr, $fault:pat) => {{
        let fault = $attempt.expect_err("the access should fail");
        assert!(matches!(fault, None | Some($fault)), "{fault:?}");
    }};
}

mod buffers;
mod completions;
mod connections;
mod datagrams;
mod device;
mod fast_pool;
mod fmr_pool;
mod lifetimes;
mod processes;
mod regions;
mod rig;
mod shared;
mod transfers;
mod unreliable;
mod waiting;
mod windows;
