//! Injected faults, as a send queue meets them.
//!
//! A link loses and reorders nothing, and many requests never travel on it. So a request is lost or
//! held back before it sets out, and the queue pair then goes through the time-out and retry that a
//! real loss would cause. Packets for another host meet their faults on the [wire](super::wire).

use std::time::Instant;

use umlx5_hw::Qpn;
use umlx5_hw::qp::Service;
use umlx5_hw::wqe::Opcode;

use super::requester::{Requester, Step, Stop};
use super::wqe::Wqe;
use crate::Fault;
use crate::engine::Engine;

/// What has been decided for a send queue. A WQE is looked at again after every wait, and must not
/// be counted again.
#[derive(Default)]
pub(crate) struct Sabotage {
    /// The last WQE to be counted, and whether it fails.
    counted: Option<(u16, bool)>,
    /// The last WQE to be tried, and whether this try is lost.
    tried: Option<(u16, bool)>,
    /// The WQEs before this one have served their delay.
    delayed: u16,
}

impl Engine {
    /// Lets the send queues that an injected delay holds back go on at `now`.
    pub(crate) fn end_delays(&mut self, now: Instant) {
        let is_delayed = |&(_, qpn): &(Instant, Qpn)| {
            self.qps.get(qpn.0).is_some_and(|qp| qp.send.state.retry.is_delayed())
        };
        let ended: Vec<_> = self.timers.extract_if(.., is_delayed).collect();
        self.timers.extend(ended.into_iter().map(|(_, qpn)| (now, qpn)));
        self.expire_timers(now);
    }
}

impl Requester<'_> {
    /// Takes the step that a fault calls for, or returns `None` if the WQE is to go ahead.
    #[cold]
    pub(super) fn sabotage(&mut self, wqe: &Wqe<'_>) -> Option<Step> {
        let (index, opcode) = (wqe.control.index(), wqe.control.opcode());
        let is_far = self.qp.remote.is_some()
            || wqe.service.is_datagram()
                && wqe.address_vector().is_ok_and(|to| self.core.is_far(to.remote_gid()));
        let posted = self.qp.posted_from(index);
        let (injector, send) = (self.core.injector.as_mut()?, &mut self.qp.send.state);
        let is_new = |last: Option<(u16, bool)>| last.is_none_or(|(last, _)| last != index);

        if send.rewound == 0 && send.next.offset == 0 && is_new(send.sabotage.counted) {
            let fails = match opcode {
                Opcode::UMR => injector.umrs.strikes(),
                _ if opcode == Opcode::NOP || wqe.service == Service::QP1 => false,
                _ => injector.requests.strikes(),
            };
            send.sabotage.counted = Some((index, fails));
        }
        if send.sabotage.counted == Some((index, true)) {
            return Some(Err(Fault::Injected(opcode)));
        } else if is_far
            || matches!(opcode, Opcode::UMR | Opcode::NOP | Opcode::SET_PSV | Opcode::MMO)
        {
            return None;
        }

        // All that is posted waits together, so that a delay costs latency and not one wait each.
        let (delay, begins) = (injector.impairment.delay, send.next.offset == 0);
        let has_waited = (1..=posted).contains(&send.sabotage.delayed.wrapping_sub(index));
        if begins && !delay.is_zero() && !has_waited {
            if send.in_flight != 0 {
                return Some(Ok(Some(Stop::Stalled)));
            }
            send.sabotage.delayed = index.wrapping_add(posted);
            return Some(Ok(Some(Stop::Delayed(delay))));
        }

        if begins && is_new(send.sabotage.tried) {
            send.sabotage.tried = Some((index, injector.impairment.loses()));
        }
        if !self.core.is_cut_off && send.sabotage.tried != Some((index, true)) {
            return None;
        } else if send.in_flight != 0 {
            return Some(Ok(Some(Stop::Stalled)));
        }
        send.sabotage.tried = None;
        if wqe.service.is_reliable() {
            return Some(Ok(Some(Stop::Unreachable)));
        }
        Some(wqe.message().map_err(Fault::from).map(|message| {
            self.finish_here(wqe, message.length);
            None
        }))
    }
}
