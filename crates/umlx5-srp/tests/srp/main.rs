//! - `formats` holds layouts and pages to Linux's headers and to sg3_utils.
//! - `login`, `commands` and `management` drive the target with hand-made requests.
//! - `keys` and `recovery` drive the initiator from a target that each test plays.
//! - `disks` joins the two, and `export` adds an NBD client.

mod commands;
mod disks;
mod export;
mod formats;
mod keys;
mod login;
mod management;
mod peers;
mod recovery;
mod rig;
