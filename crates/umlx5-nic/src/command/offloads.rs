//! The commands on DC targets and PSVs.

use umlx5_hw::command::{Command, ObjectIn, ObjectOut};
use umlx5_hw::dc::{DctBox, DctState};
use umlx5_hw::mkey::{AccessMode, MkeyContext, OCTOWORD};
use umlx5_hw::qp::{AddressPath, QpContext, QpState, SCATTER_64, Service};
use umlx5_hw::signature::{Bsf, CreatePsvIn, MAX_PSVS};
use umlx5_hw::{Event, Qpn};
use zerocopy::IntoBytes;

use super::user::Tenant;
use super::{Refusal, at_most, one_more, parse, room, unless};
use crate::engine::Engine;
use crate::qp::Qp;
use crate::transport::Target;

const TARGET: &str = "DC target";

impl Engine {
    /// Runs a command that is none of the usual ones.
    pub(super) fn execute_offload(
        &mut self,
        head: &ObjectIn,
        input: &[u8],
        output: &mut [u8],
    ) -> Result<(), Refusal> {
        let number = head.number();
        match head.command() {
            Command::CREATE_PSV => self.create_psvs(parse(input)?.0, output),
            Command::DESTROY_PSV if self.core.keys.psvs.destroy(number) => Ok(()),
            Command::DESTROY_PSV => Err(Refusal::Unknown("PSV", number)),
            Command::CREATE_DCT => self.create_target(parse(input)?.0, output),
            Command::DRAIN_DCT => self.drain_target(number),
            Command::DESTROY_DCT => self.destroy_target(number),
            Command::ARM_DCT => self.find_target(number).map(|target| target.armed = true),
            Command::QUERY_DCT => {
                let answer = DctBox::new().with_context(self.find_target(number)?.context);
                room(output, size_of_val(&answer))
                    .map(|room| room.copy_from_slice(answer.as_bytes()))
            }
            _ => Err(Refusal::Opcode),
        }
    }

    pub(super) fn check_signatures(&self, key: &MkeyContext) -> Result<(), Refusal> {
        if key.bsf_octowords() == 0 && !key.signature_enabled() {
            return Ok(());
        }
        unless(!self.core.caps.general.sho(), "signature keys")?;
        unless(
            key.access_mode() != AccessMode::KLM,
            "signatures on a key that is not a list of pieces",
        )?;
        unless(
            key.bsf_octowords() * OCTOWORD != size_of::<Bsf>(),
            "a byte stream format of this size",
        )
    }

    fn create_psvs(&mut self, request: &CreatePsvIn, output: &mut [u8]) -> Result<(), Refusal> {
        let answer = room(output, size_of::<ObjectOut>() + MAX_PSVS * size_of::<u32>())?;
        let caps = self.core.caps.general;
        unless(!caps.sho(), "signature keys")?;
        unless(request.count() == 0, "making no PSV")?;
        at_most("num_psv", request.count(), MAX_PSVS)?;
        self.check_domain(request.pd())?;
        let psvs = &mut self.core.keys.psvs;
        // Each key can use two.
        one_more("PSVs", psvs.count() + request.count() - 1, caps.log_max_mkey().min(22) + 1)?;
        let numbers = answer[size_of::<ObjectOut>()..].as_chunks_mut().0;
        numbers[..request.count()].fill_with(|| psvs.create(request.pd()).to_be_bytes());
        Ok(())
    }

    fn create_target(&mut self, request: &DctBox, output: &mut [u8]) -> Result<(), Refusal> {
        let (asked, caps) = (request.context(), self.core.caps.general);
        unless(!caps.dct(), "dynamically connected transport")?;
        unless(
            ![0, SCATTER_64].contains(&asked.scatter_receives()),
            "scattering this much into a CQE",
        )?;
        let path = AddressPath::new().with_port(asked.port()).with_pkey_index(asked.pkey_index());
        let context = QpContext::new()
            .with_state(QpState::READY_TO_SEND)
            .with_service(Service::DCT)
            .with_pd(asked.pd())
            .with_send_cq(asked.cq())
            .with_receive_cq(asked.cq())
            .with_user_index(asked.user_index())
            .with_remote_rights(asked.remote_rights())
            .with_min_rnr_timer(asked.min_rnr_timer())
            .with_scatter_receives(asked.scatter_receives())
            .with_access_key(asked.access_key())
            .with_mtu(asked.mtu())
            .with_path(path.with_global(true).with_source_gid_index(asked.source_gid_index()));
        self.check_settings(&context)?;
        self.check_domain(asked.pd())?;
        let cq = self.find_cq(asked.cq())?;
        one_more("queue pairs", self.qps.count(), caps.log_max_qp())?;
        self.user.check_mapped(Tenant::Cq(asked.cq().0))?;
        self.user.check_mapped(Tenant::Pool(asked.srq()))?;
        let srq = self.find_srq(asked.srq())?;
        unless(srq.cq.is_some(), "sharing an XRC receive queue")?;

        let mut qp = Box::new(Qp::without_rings(Qpn(0), context, (srq, asked.srq()), cq));
        let context_now = asked.with_state(DctState::ACTIVE).with_violations(0);
        qp.target = Some(Box::new(Target { context: context_now, armed: false }));
        let number = self.qps.insert(|number| {
            qp.number = Qpn(number);
            qp
        })?;
        self.find_srq(asked.srq())?.users += 1;
        *self.core.reports.users(cq) += 1;
        self.show(Qpn(number));
        ObjectOut::new()
            .with_number(number)
            .write_to_prefix(output)
            .expect("every answer has room");
        Ok(())
    }

    fn find_target(&mut self, number: u32) -> Result<&mut Target, Refusal> {
        let found = self.qps.get_mut(number).and_then(|qp| qp.target.as_deref_mut());
        found.ok_or(Refusal::Unknown(TARGET, number))
    }

    /// Takes no more requests, and flushes the receives of messages that have begun.
    pub(crate) fn drain_target(&mut self, number: u32) -> Result<(), Refusal> {
        let target = self.find_target(number)?;
        target.context = target.context.with_state(DctState::DRAINED);
        self.halt(Qpn(number), QpState::RESET);
        for stand_in in self.neighbours.take_stand_ins(Qpn(number)) {
            self.dismiss(stand_in);
        }
        self.core.reports.events.push(Event::TargetDrained(Qpn(number)));
        Ok(())
    }

    pub(crate) fn destroy_target(&mut self, number: u32) -> Result<(), Refusal> {
        let context = self.find_target(number)?.context;
        if context.state() != DctState::DRAINED {
            return Err(Refusal::Busy(TARGET, number));
        }
        let cq = self.find_cq(context.cq())?;
        self.find_srq(context.srq())?.users -= 1;
        *self.core.reports.users(cq) -= 1;
        self.qps.remove(number);
        Ok(())
    }
}
