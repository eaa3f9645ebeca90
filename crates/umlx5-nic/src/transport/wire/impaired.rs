//! Injected faults on the wire: a medium that loses and delays what the real one would have carried.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use umlx5_fabric::Member;

use crate::engine::Engine;
use crate::inject::Impairment;
use crate::roce::{Destination, Medium, Received};

/// Beyond this many, delayed packets are lost, as in a switch whose buffer is full.
const MOST_DELAYED: usize = 1 << 14;

struct State {
    medium: Box<dyn Medium>,
    impairment: Impairment,
    is_cut_off: bool,
    delayed: VecDeque<(Instant, Destination, Vec<u8>)>,
}

impl State {
    /// What has left the card arrives, whatever becomes of the card.
    fn release_all(&mut self) {
        for (_, to, packet) in self.delayed.drain(..) {
            self.medium.send(to, &packet, packet.len());
        }
    }
}

impl Drop for State {
    fn drop(&mut self) {
        self.release_all();
    }
}

/// The wire has one handle as its medium, and another through which the faults are changed.
#[derive(Clone)]
pub(super) struct Impaired(Arc<Mutex<State>>);

impl Impaired {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Sends what has waited long enough, and returns when more will have.
    fn release(&self, now: Instant) -> Option<Instant> {
        let State { medium, delayed, .. } = &mut *self.state();
        while let Some((_, to, packet)) = delayed.pop_front_if(|(due, ..)| *due <= now) {
            medium.send(to, &packet, packet.len());
        }
        delayed.front().map(|(due, ..)| *due)
    }
}

impl Medium for Impaired {
    fn source(&self) -> SocketAddr {
        self.state().medium.source()
    }

    /// A packet's checksum covers its place in the batch, so one that may be lost travels alone.
    fn batch_limit(&self) -> usize {
        let state = self.state();
        if state.impairment.is_harmless() { state.medium.batch_limit() } else { 1 }
    }

    fn room(&self) -> usize {
        self.state().medium.room()
    }

    fn send(&mut self, to: Destination, packets: &[u8], packet_size: usize) {
        let State { medium, impairment, is_cut_off, delayed } = &mut *self.state();
        if *is_cut_off || impairment.loses() || delayed.len() == MOST_DELAYED {
        } else if impairment.delay.is_zero() {
            medium.send(to, packets, packet_size);
        } else {
            delayed.push_back((Instant::now() + impairment.delay, to, packets.to_vec()));
        }
    }

    fn receive(&mut self, buffer: &mut [u8]) -> Option<Received> {
        self.release(Instant::now());
        let mut state = self.state();
        state.medium.receive(buffer).filter(|_| !state.is_cut_off)
    }

    fn keep_house(&mut self, member: &Member) {
        self.release(Instant::now());
        self.state().medium.keep_house(member);
    }
}

impl Engine {
    /// Gives the wire, if there is one, the faults that are set now.
    pub(crate) fn impair_wire(&mut self) {
        self.flush_wire();
        let impairment = self.core.injector.as_ref().map(|it| it.impairment.clone());
        let (impairment, is_cut_off) = (impairment.unwrap_or_default(), self.core.is_cut_off);
        let Some(mut wire) = self.core.wire.take() else { return };
        if let Some(impaired) = &wire.impaired {
            let mut state = impaired.state();
            (state.impairment, state.is_cut_off) = (impairment, is_cut_off);
            if state.impairment.delay.is_zero() {
                state.release_all();
            }
        } else if is_cut_off || !impairment.is_harmless() {
            let (medium, delayed) = (wire.outlet.medium, VecDeque::new());
            let state = State { medium, impairment, is_cut_off, delayed };
            let impaired = Impaired(Arc::new(Mutex::new(state)));
            wire.outlet.medium = Box::new(impaired.clone());
            wire.impaired = Some(impaired);
        }
        self.core.wire = Some(wire);
    }

    /// Sends all that is waiting or delayed, since the process is about to end.
    pub(crate) fn empty_wire(&mut self) {
        self.flush_wire();
        let impaired = self.core.wire.iter().flat_map(|wire| &wire.impaired);
        impaired.for_each(|impaired| impaired.state().release_all());
    }

    /// Sends the packets whose delay is over, and returns when the next one's will be.
    pub(crate) fn release_delayed(&self, now: Instant) -> Option<Instant> {
        self.core.wire.as_ref()?.impaired.as_ref()?.release(now)
    }
}
