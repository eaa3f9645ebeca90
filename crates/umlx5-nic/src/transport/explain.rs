//! Putting a failure into words: what was asked, what the program will see, and why.
//!
//! Each card explains its own side. Of a peer's keys and memory a requester hears only what a NAK
//! says, and of a peer on another host nothing more at all.

use std::fmt;

use umlx5_hw::cq::Syndrome;
use umlx5_hw::qp::Service;
use umlx5_hw::wqe::Opcode;
use umlx5_hw::{Mkey, QpAlarm, Qpn};
use umlx5_wire::roce;

use super::packet::Packet;
use super::wqe::{Wqe, WqeBuffer};
use crate::engine::{Core, Engine};
use crate::fault::Bytes;
use crate::qp::{Blame, Qp};
use crate::{Fault, KeyFault, Remark, Topic, model};

/// What a work request, or a peer's packet, asks for.
#[derive(Clone, Copy)]
pub(crate) struct Request {
    opcode: Opcode,
    length: Option<usize>,
    /// The remote key, or the one that a UMR changes.
    key: Mkey,
    address: usize,
}

impl Request {
    pub(super) fn posted(wqe: &Wqe<'_>) -> Self {
        let (opcode, key) = (wqe.control.opcode(), Mkey(wqe.control.immediate()));
        match wqe.message() {
            Ok(message) if !matches!(opcode, Opcode::UMR | Opcode::SET_PSV | Opcode::MMO) => {
                let (key, address) = (message.remote.key(), message.remote.address());
                Self { opcode, length: Some(message.length), key, address }
            }
            _ => Self { opcode, length: None, key, address: 0 },
        }
    }

    /// On the wire, a send does not say how long it is.
    pub(super) fn arrived(packet: &Packet) -> Self {
        let Packet { opcode, key, address, remaining, .. } = *packet;
        Self { opcode, length: opcode.has_remote_segment().then_some(remaining), key, address }
    }
}

impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.opcode {
            Opcode::SEND | Opcode::SEND_IMMEDIATE => f.write_str("send"),
            Opcode::SEND_INVALIDATE => f.write_str("send with invalidation"),
            Opcode::WRITE | Opcode::WRITE_IMMEDIATE => f.write_str("write"),
            Opcode::READ => f.write_str("read"),
            Opcode::COMPARE_SWAP => f.write_str("compare-and-swap"),
            Opcode::FETCH_ADD => f.write_str("fetch-and-add"),
            Opcode::UMR => write!(f, "UMR on key {}", self.key),
            Opcode::MMO => f.write_str("copy"),
            other => write!(f, "request {other:?}"),
        }?;
        let Some(length) = self.length else { return Ok(()) };
        write!(f, " of {}", Bytes(length))?;
        if self.opcode.has_remote_segment() {
            write!(f, " at {:#x} with rkey {}", self.address, self.key)?;
        }
        Ok(())
    }
}

/// The name that verbs has for a syndrome.
fn status(syndrome: Syndrome) -> &'static str {
    match syndrome {
        Syndrome::LOCAL_LENGTH => "IBV_WC_LOC_LEN_ERR",
        Syndrome::LOCAL_OPERATION => "IBV_WC_LOC_QP_OP_ERR",
        Syndrome::LOCAL_PROTECTION => "IBV_WC_LOC_PROT_ERR",
        Syndrome::BIND => "IBV_WC_MW_BIND_ERR",
        Syndrome::REMOTE_INVALID_REQUEST => "IBV_WC_REM_INV_REQ_ERR",
        Syndrome::REMOTE_ACCESS => "IBV_WC_REM_ACCESS_ERR",
        Syndrome::REMOTE_OPERATION => "IBV_WC_REM_OP_ERR",
        Syndrome::RETRY_EXCEEDED => "IBV_WC_RETRY_EXC_ERR",
        Syndrome::RNR_RETRY_EXCEEDED => "IBV_WC_RNR_RETRY_EXC_ERR",
        _ => "an error",
    }
}

/// The key at fault and what is wrong with it, behind any indirect keys.
fn culprit(fault: &Fault) -> Option<(Mkey, Option<&KeyFault>)> {
    let (mut key, mut cause) = match fault {
        Fault::LocalKey(key, cause) | Fault::RemoteKey(key, cause) => (*key, cause),
        Fault::Umr(key, _) => return Some((*key, None)),
        _ => return None,
    };
    while let KeyFault::Piece(piece, inner) = cause {
        (key, cause) = (*piece, inner);
    }
    Some((key, Some(cause)))
}

impl Engine {
    /// Tells the witness why `qpn` fails through `blame`, or without one drops the request that has
    /// `arrived`.
    #[cold]
    pub(crate) fn explain(
        &mut self,
        qpn: Qpn,
        blame: Option<Blame>,
        arrived: Option<Request>,
        fault: &Fault,
    ) {
        self.failures += 1;
        let qp = self.qps.get(qpn.0);
        // The driver gives the failure of its own UMR to whoever asked for that.
        let is_drivers = qp.is_some_and(|qp| qp.context.service() == Service::REG_UMR);
        let Some(witness) = self.core.witness.clone().filter(|_| !is_drivers) else { return };

        let theirs = arrived.map_or("request".into(), |request| request.to_string());
        let status = status(fault.syndrome());
        let what = match blame {
            Some(Blame::Send(index)) => {
                let mut buffer = WqeBuffer::default();
                let wqe = qp.and_then(|qp| buffer.fetch_send(qp, index).ok());
                let ours = wqe.map_or("request".into(), |wqe| Request::posted(&wqe).to_string());
                format!("its {ours} failed with {status}")
            }
            Some(Blame::Receive) => format!("its receive failed with {status}"),
            Some(Blame::Alarm(QpAlarm::Access)) => {
                format!("it refused the peer's {theirs}, with IBV_EVENT_QP_ACCESS_ERR")
            }
            Some(Blame::Alarm(QpAlarm::InvalidRequest)) => {
                format!("it refused the peer's {theirs}, with IBV_EVENT_QP_REQ_ERR")
            }
            Some(Blame::Alarm(QpAlarm::Fatal)) => "it failed with IBV_EVENT_QP_FATAL".into(),
            None => format!("it dropped the peer's {theirs}"),
        };
        let why =
            qp.and_then(|qp| self.core.detail(qp, fault)).unwrap_or_else(|| fault.to_string());
        let culprit = culprit(fault);
        let is_hidden = matches!(culprit, Some((_, Some(KeyFault::Unmapped(_)))));
        let moral = if is_hidden { "; a real card would go on using the old pages" } else { "" };
        witness.remark(&Remark {
            topic: if is_hidden { Topic::Bug } else { Topic::Failure },
            text: format!("queue pair {qpn}: {what}: {why}{moral}"),
            queue_pair: Some(qpn),
            key: culprit.map(|(key, _)| key),
        });
    }
}

impl Core {
    /// The cause, where the card knows more of it than `fault` says.
    fn detail(&mut self, qp: &Qp, fault: &Fault) -> Option<String> {
        Some(match fault {
            Fault::Unanswered(_) => {
                let retries = qp.context.retry_count();
                format!("no answer after {retries} retries: {}", self.why_unanswered(qp))
            }
            Fault::NotReady(_) => format!("{fault}, after {} retries", qp.context.rnr_retry()),
            Fault::CqOverrun(cqn) => {
                format!(
                    "{fault}: all its {} entries were waiting to be polled",
                    self.reports.size(*cqn)?
                )
            }
            _ => return None,
        })
    }

    /// Compares the queue pair's settings with what its peer has posted on the fabric.
    fn why_unanswered(&mut self, qp: &Qp) -> String {
        let (path, to) = (qp.context.path(), qp.context.remote_qpn());
        if self.is_cut_off {
            return "the fault port-down was injected".into();
        } else if qp.remote.is_some() {
            let host = roce::address_of(path.remote_gid());
            return format!(
                "queue pair {to} at {host} is unreachable, not ready, or connected differently"
            );
        }
        let owner = self.lookouts.queue_pairs.owner_of(to.0).ok().flatten();
        let peer = owner.and_then(|id| self.member.fabric().peer(id).ok()?);
        let Some(peer) = peer.filter(|peer| !peer.is_gone(self.member.fabric())) else {
            return format!(
                "no process on this fabric has queue pair {to}: it has ended, or dest_qp_num is wrong"
            );
        };
        let (lid, name) =
            (model::lid(peer.device()), format!("queue pair {to} of process {}", peer.pid()));
        if !self.port.is_ethernet() && path.remote_lid() != lid {
            return format!("{name} is at LID {lid}, but dlid is {}", path.remote_lid());
        } else if !self.port.is_ethernet()
            && path.global()
            && path.remote_gid() != model::gid(peer.device())
        {
            let [theirs, ours] =
                [model::gid(peer.device()), path.remote_gid()].map(std::net::Ipv6Addr::from);
            return format!("{name} is at GID {theirs}, but dgid is {ours}");
        }
        let mismatch = match self.lookouts.queue_pair_anywhere(to) {
            None => {
                "cannot receive: it is destroyed, in error or not yet in RTR, or its port is down"
                    .into()
            }
            Some(theirs) if !theirs.is_connected_to(qp.number) => {
                format!("is connected to queue pair {}", theirs.remote_qpn)
            }
            Some(theirs) if theirs.service != qp.context.service() => {
                format!("is {:?}, and this one {:?}", theirs.service, qp.context.service())
            }
            Some(theirs) if theirs.first_sequence != qp.context.send_psn() => {
                format!(
                    "has rq_psn {:#x}, but sq_psn here is {:#x}",
                    theirs.first_sequence,
                    qp.context.send_psn()
                )
            }
            Some(_) if self.injector.is_some() => {
                "is ready, but injected faults lose the packets".into()
            }
            Some(_) => "is ready now, but was not in time, or one side has been reset".into(),
        };
        format!("{name} {mismatch}")
    }
}
