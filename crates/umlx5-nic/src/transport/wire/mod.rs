//! The transports over RoCEv2, which loses, repeats and reorders packets.
//!
//! A requester cuts each message into bursts of packets and keeps them until they are acknowledged
//! ([`flight`]). A responder turns each packet into one of the link's, which the same code then
//! checks and carries out ([`inflow`]). A packet for another member is passed on to it ([`ingress`]).

mod flight;
mod impaired;
mod inflow;
mod ingress;
mod mirror;
#[cfg(test)]
mod simulation;
mod window;

use std::collections::{HashMap, VecDeque};
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use umlx5_fabric::{Direction, WIRE};
use umlx5_hw::Qpn;
use umlx5_hw::qp::QpContext;
use umlx5_wire::frame::{Frame, MAX_HEADERS};
use umlx5_wire::roce::{self, ICRC};

pub(crate) use mirror::Mirror;

use crate::Inaccessible;
use crate::engine::{Core, Engine, Runner};
use crate::memory::Pieces;
use crate::roce::{BATCH_BYTES, BATCH_PACKETS, Destination, Medium, Outlet};
use flight::Flight;
use inflow::Inflow;
use ingress::Inbox;
use window::Window;

/// For how many rounds of housekeeping after a packet the socket is worth polling.
const WARM_ROUNDS: u32 = 10;

/// A card's end of the wire.
pub(crate) struct Wire {
    outlet: Outlet,
    impaired: Option<impaired::Impaired>,
    inbox: Inbox,
    windows: HashMap<IpAddr, Window>,
    /// The queue pairs with packets unanswered, acknowledgements to send, and reads to answer.
    flying: Vec<Qpn>,
    owing: Vec<Qpn>,
    reading: VecDeque<Qpn>,
    /// What the responder has fetched for the present packet.
    pub(super) answer: Vec<u8>,
    last_used: u32,
    /// The program itself has looked at the wire since this was last cleared.
    pub(crate) polled: Arc<AtomicBool>,
}

/// What a queue pair keeps whose peer is across the wire.
pub(crate) struct Remote {
    destination: Destination,
    mtu: usize,
    flight: Flight,
    inflow: Inflow,
}

impl Remote {
    pub(crate) fn new(context: &QpContext) -> Self {
        let path = context.path();
        let (traffic_class, hop_limit) = (path.traffic_class(), path.hop_limit());
        Self {
            destination: Destination {
                address: roce::address_of(path.remote_gid()),
                traffic_class,
                hop_limit,
            },
            mtu: 128 << context.mtu(),
            flight: Flight::default(),
            inflow: Inflow::expecting(context.receive_psn()),
        }
    }

    /// The bytes that one system call can carry.
    fn burst(&self) -> usize {
        self.mtu * BATCH_PACKETS.min(BATCH_BYTES / (self.mtu + MAX_HEADERS + ICRC))
    }
}

impl Wire {
    pub(crate) fn new(medium: Box<dyn Medium>) -> Self {
        Self {
            outlet: Outlet::new(medium),
            impaired: None,
            inbox: Inbox::default(),
            windows: HashMap::new(),
            flying: Vec::new(),
            owing: Vec::new(),
            reading: VecDeque::new(),
            answer: Vec::new(),
            last_used: WARM_ROUNDS.wrapping_neg(),
            polled: Arc::default(),
        }
    }
}

impl Core {
    /// Whether a packet for `gid` leaves this host.
    #[inline]
    pub(crate) fn is_far(&self, gid: [u8; 16]) -> bool {
        self.wire.is_some() && gid != self.port.gid() && !roce::address_of(gid).is_multicast()
    }

    /// Whether the wire has been used lately, so that each pass looks at it.
    #[inline]
    pub(crate) fn is_wire_warm(&self) -> bool {
        self.wire
            .as_ref()
            .is_some_and(|wire| self.rounds.wrapping_sub(wire.last_used) < WARM_ROUNDS)
    }

    pub(crate) fn warm_wire(&mut self) {
        self.wire.iter_mut().for_each(|wire| wire.last_used = self.rounds);
    }

    /// Sends `pieces` as the packets that `frame` is cut into, once the wire is next flushed.
    #[inline]
    pub(super) fn emit(
        &mut self,
        to: Destination,
        frame: Frame,
        pieces: &Pieces,
        mtu: usize,
    ) -> Result<(), Inaccessible> {
        let Some(wire) = &mut self.wire else { return Ok(()) };
        wire.last_used = self.rounds;
        frame.cut(pieces.bytes(), mtu).try_for_each(|(frame, range)| {
            self.member.commons().count(WIRE, Direction::Write, 1, range.len());
            wire.outlet.push(to, frame, pieces, range, self.capture.as_ref())
        })
    }
}

impl Engine {
    /// Takes one turn at the wire, and returns how much moved.
    #[inline(never)]
    pub(crate) fn pass_wire(&mut self, runner: Runner) -> usize {
        self.flush_wire();
        let moved = self.receive_from_wire(runner) + self.answer_reads();
        // A program that is about to answer takes the acknowledgement along, which saves a system call.
        self.send_acknowledgements(runner == Runner::Poller && self.core.reports.completed);
        if let Some(wire) = &mut self.core.wire {
            wire.outlet.flush();
            if runner == Runner::Poller {
                wire.polled.store(true, Ordering::Relaxed);
            }
        }
        moved
    }

    /// Sends all that is waiting to go.
    #[inline]
    pub(crate) fn flush_wire(&mut self) {
        if self.core.wire.is_some() {
            self.send_acknowledgements(false);
            self.core.wire.iter_mut().for_each(|wire| wire.outlet.flush());
        }
    }

    pub(crate) fn keep_wire(&mut self) {
        if let Some(wire) = &mut self.core.wire {
            wire.outlet.medium.keep_house(&self.core.member);
            wire.windows.retain(|_, window| window.is_worth_keeping());
        }
    }
}
