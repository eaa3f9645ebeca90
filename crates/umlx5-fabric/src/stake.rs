//! Names that any number of members hold together, and that last until the last lets go.

use std::sync::atomic::AtomicU8;

use crate::lease::{self, Lease};
use crate::{Error, Fabric, member};

/// One hold on a name.
pub struct Stake(#[expect(dead_code, reason = "it is held, not read")] Lease<AtomicU8>);

impl Fabric {
    /// Takes a hold on `name`, and returns whether another was there.
    pub fn stake(&self, name: &str) -> Result<(Stake, bool), Error> {
        let prefix = format!("stake-{name}-");
        let mut others = lease::list(self)?.filter(|path| {
            path.file_name()
                .is_some_and(|file| file.as_encoded_bytes().starts_with(prefix.as_bytes()))
        });
        let held = others.any(|path| matches!(lease::visit::<AtomicU8>(&path, 1), Ok(Some(_))));
        loop {
            let path = lease::path(self, format_args!("{prefix}{:x}", member::random(self)?));
            if let Some(lease) = Lease::take(path, 1, 0)? {
                return Ok((Stake(lease), held));
            }
        }
    }
}
