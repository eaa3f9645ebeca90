//! The public API, on fabrics of the tests' own. Every transfer has its bytes checked.

/// Asserts that a call was refused with an error that matches, and gives what it handed back.
macro_rules! rejected {
    ($call:expr, $error:pat) => {{
        let rejected = $call.expect_err("the call should be refused");
        assert!(matches!(rejected.error, $error), "{:?}", rejected.error);
        rejected.value
    }};
}

/// The same for a call that hands nothing back.
macro_rules! refused {
    ($call:expr, $error:pat) => {{
        let error = $call.expect_err("the call should be refused");
        assert!(matches!(error, $error), "{error:?}");
    }};
}

mod buffers;
mod connections;
mod device;
mod fast_pool;
mod fmr_pool;
mod lifetimes;
mod processes;
mod regions;
mod rig;
mod transfers;
mod waiting;
mod windows;
