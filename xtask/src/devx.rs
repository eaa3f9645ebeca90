//! The Rust API's tests once more, on the back end for real cards: through the stock libmlx5, with
//! `umlx5 run` as the kernel and the card.

use anyhow::Result;

use crate::setup;
use crate::umlx5::Umlx5;

/// The tests of what that back end refuses. `a_real_card_refuses_what_is_the_kernels` sees that it does.
const LEFT_OUT: [&str; 8] = [
    "connections::",
    "fmr_pool::",
    "a_whole_address_space_reaches_plain_memory",
    "device_memory_serves_both_ends",
    "one_xrc_connection_reaches",
    "a_drained_queue_pair_holds_its_sends",
    // These two page on demand.
    "a_sparse_region_is_paged_on_demand",
    "a_piece_of_more_than_2_gib_is_split",
];

pub(crate) fn test_rust_api() -> Result<()> {
    setup::install_packages(setup::TO_RUN)?;
    let umlx5 = Umlx5::build_for_tests()?;
    let run = umlx5.subcommand(&["run", "--quiet", "--strict"]);
    let words = [run.get_program()].into_iter().chain(run.get_args()).chain(["--".as_ref()]);
    let runner = serde_json::to_string(&Vec::from_iter(words.map(|word| word.to_string_lossy())))?;
    let mut cargo = setup::cargo();
    cargo.args(["test", "--workspace", "--test", "api", "--config"]);
    cargo.arg(format!("target.'cfg(all())'.runner = {runner}")).arg("--");
    cargo.args(LEFT_OUT.iter().flat_map(|name| ["--skip", name]));
    setup::run_visibly(cargo.env("UMLX5_TEST_DEVICE", "mlx5_0"))
}
