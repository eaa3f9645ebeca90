//! Mailboxes and events that are somebody else's: what DEVX needs of the driver.

#![allow(unsafe_code)]

use crate::{Device, Error, Listener, Pin, Subject, Subscription};

impl Device {
    /// Runs a command as it stands.
    ///
    /// # Safety
    /// As for [`umlx5_hw::Hca::execute`]. The command must leave the driver's own objects alone.
    pub unsafe fn pass(&self, input: &[u8], output: &mut [u8]) -> Result<(), Error> {
        let makes_key = input.starts_with(&umlx5_hw::command::Command::CREATE_MKEY.0.to_be_bytes());
        // SAFETY: passed on to the caller.
        let mut execute = || unsafe { self.firmware.execute(input, output) };
        if makes_key { self.cache.making_room(execute) } else { execute() }
    }

    /// Pins memory that mailboxes are to name. It counts as a registration.
    pub fn pin_user_memory(&self, address: usize, length: usize) -> Result<Pin, Error> {
        self.admit_registration()?;
        Pin::unaccounted(&self.firmware.hca, umlx5_hw::Pdn(0), address, length, true)
    }

    /// Hands `listener` the events of an object that was made through [`Self::pass`].
    pub fn listen(&self, subject: Subject, listener: Listener) -> Subscription {
        self.firmware.events.subscribe(subject, listener)
    }
}
