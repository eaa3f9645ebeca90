//! The targets of dynamically connected transport.

use std::sync::Arc;

use umlx5_hw::Qpn;
use umlx5_hw::command::{Command, ObjectIn, ObjectOut};
use umlx5_hw::dc::{DctBox, DctContext};
use zerocopy::IntoBytes;

use super::{Cq, Srq};
use crate::error::needs;
use crate::firmware::Object;
use crate::{Error, Pd};

/// Takes the requests of any initiator that knows its number and its access key.
pub struct Dct {
    object: Object,
}

impl Dct {
    /// Makes a target with the `settings`, whose messages land in `srq` and complete on `cq`.
    pub fn new(
        pd: &Arc<Pd>,
        srq: &Arc<Srq>,
        cq: &Arc<Cq>,
        settings: DctContext,
    ) -> Result<Self, Error> {
        let firmware = &pd.device.firmware;
        needs(firmware.caps.dct(), "dynamically connected transport")?;
        let context = settings.with_pd(pd.number()).with_srq(srq.number()).with_cq(cq.number());
        let request = DctBox::new().with_command(Command::CREATE_DCT).with_context(context);
        let keep = Box::new((pd.clone(), srq.clone(), cq.clone()));
        Ok(Self { object: firmware.create(request.as_bytes(), Command::DESTROY_DCT, Some(keep))? })
    }

    /// Its number.
    pub fn number(&self) -> Qpn {
        Qpn(self.object.number)
    }

    /// Its settings, as the card has them.
    pub fn query(&self) -> Result<DctContext, Error> {
        self.object
            .firmware
            .call::<DctBox>(&self.command(Command::QUERY_DCT))
            .map(|answer| answer.context())
    }

    fn command(&self, command: Command) -> ObjectIn {
        ObjectIn::new().with_command(command).with_number(self.object.number)
    }
}

impl Drop for Dct {
    fn drop(&mut self) {
        // One that has not drained is not destroyed either, and then keeps its queues alive.
        let _ = self.object.firmware.call::<ObjectOut>(&self.command(Command::DRAIN_DCT));
    }
}
