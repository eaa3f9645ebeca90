//! Real cards, beside the software one.

use std::sync::Arc;

use crate::cache::Profile;
use crate::soft::{self, Sharer};
use crate::{Device, Error, Result};

impl Device {
    /// The [names](crate::DeviceOptions::name) of the devices that can be opened: the mlx5 cards that
    /// rdma-core finds, if it is installed, and then [`soft::NAME`].
    pub fn names() -> Vec<String> {
        let mut names = umlx5_devx::names().unwrap_or_default();
        names.push(soft::NAME.into());
        names
    }

    pub(crate) fn open_real(name: &str, profile: Profile) -> Result<Self> {
        let card = umlx5_devx::Card::open(name).map_err(|cause| Error::Open(cause.into()))?;
        Self::new(umlx5_driver::Device::open(Arc::new(card), profile)?, Sharer(None))
    }
}
