//! Memory on the card itself, and its regions.

use std::sync::Arc;

use umlx5_hw::Qpn;
use umlx5_hw::command::{AllocateMemoryIn, AllocateMemoryOut, Command, FreeMemoryIn, ObjectOut};
use umlx5_hw::mkey::{MkeyContext, Rights};

use super::loaded::Loaded;
use super::{Backing, Region, Registration, plan};
use crate::error::{at_most, needs};
use crate::key::Key;
use crate::{Device, Error, Pd};

/// The card hands out device memory in blocks of 2^this bytes.
const LOG_BLOCK: u8 = 6;

fn in_blocks(length: usize) -> usize {
    length.next_multiple_of(1 << LOG_BLOCK)
}

/// A piece of device memory.
pub struct DeviceMemory {
    address: usize,
    length: usize,
    device: Arc<Device>,
}

impl DeviceMemory {
    /// Allocates `length` bytes, aligned to 2^`log_alignment`.
    pub fn new(device: &Arc<Device>, length: usize, log_alignment: u8) -> Result<Arc<Self>, Error> {
        let capacity = device.host_caps().device_memory();
        needs(capacity != 0, "device memory")?;
        at_most("the size of device memory", length, capacity)?;
        let request = AllocateMemoryIn::new()
            .with_command(Command::ALLOC_MEMIC)
            .with_length(in_blocks(length));
        let request = request.with_log_alignment(log_alignment.saturating_sub(LOG_BLOCK));
        let address = device.firmware.call::<AllocateMemoryOut>(&request)?.address();
        Ok(Arc::new(Self { address, length, device: device.clone() }))
    }

    /// Where this process sees it.
    pub fn address(&self) -> usize {
        self.address
    }

    /// Its size in bytes.
    pub fn length(&self) -> usize {
        self.length
    }

    /// Makes a region of `length` bytes from `offset` on, whose I/O addresses count from zero.
    pub fn register(
        self: &Arc<Self>,
        pd: &Arc<Pd>,
        offset: usize,
        length: usize,
        rights: Rights,
    ) -> Result<Region, Error> {
        let device = &self.device;
        needs(Arc::ptr_eq(device, &pd.device), "regions of another card's memory")?;
        at_most("the end of the region", offset.saturating_add(length), self.length)?;
        let address = self.address + offset;
        let context = MkeyContext::new().in_device_memory().with_pd(pd.number()).with_qpn(Qpn::ANY);
        let context = context
            .with_rights(plan::effective_rights(rights, device.caps())?)
            .with_start(address)
            .with_length(length);
        let key = device.cache.making_room(|| Key::create(&device.firmware, context, &[]))?;
        let registration = Registration { address, length, iova: 0, rights, on_demand: false };
        Ok(Region::around(pd, Loaded::complete(key), Backing::OnCard(self.clone()), registration))
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        let request =
            FreeMemoryIn::new().with_command(Command::DEALLOC_MEMIC).with_address(self.address);
        // A failure leaves it the card's, which harms nothing else.
        let _ =
            self.device.firmware.call::<ObjectOut>(&request.with_length(in_blocks(self.length)));
    }
}
