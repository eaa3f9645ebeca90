//! The examples, as they are. This has a binary to itself, since it changes the environment.

#![allow(unsafe_code)]

#[path = "../examples/async_counter.rs"]
mod async_counter;
#[path = "../examples/echo.rs"]
mod echo;
#[path = "../examples/fast_registration.rs"]
mod fast_registration;

#[test]
fn the_examples_run_on_the_fabric_that_the_environment_names() {
    let fabric = tempfile::tempdir().unwrap();
    // SAFETY: this is the only test, and it has started no thread yet.
    unsafe { std::env::set_var("UMLX5_FABRIC", fabric.path()) };
    async_counter::main().unwrap();
    echo::main().unwrap();
    fast_registration::main().unwrap();
    assert_ne!(fabric.path().read_dir().unwrap().count(), 0);
}
