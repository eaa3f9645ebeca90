//! What the tasks and the integration tests share: building, packaging, confining and running programs.

pub mod capture;
pub mod cc;
pub mod confine;
pub mod job;
pub mod manual;
mod metadata;
pub mod package;

use std::path::Path;

use tempfile::TempDir;

/// The variable that gives the tests the prefix of a second rdma-core.
pub const RDMA_CORE_VAR: &str = "UMLX5_TEST_RDMA_CORE";

/// The root of the checkout.
pub fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is inside the workspace")
}

/// A folder for fabrics: in memory where possible, as the default fabric is.
pub fn scratch_folder() -> std::io::Result<TempDir> {
    TempDir::with_prefix_in("umlx5-xtask-", "/dev/shm")
        .or_else(|_| TempDir::with_prefix("umlx5-xtask-"))
}
