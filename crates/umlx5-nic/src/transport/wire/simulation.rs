//! Two cards on a virtual clock, joined by a network that loses, repeats, delays and damages packets.

#![allow(unsafe_code)]

use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use fastrand::Rng;
use umlx5_fabric::{Fabric, Member, Settings};
use umlx5_hw::command::{Command, CreateCqIn, CreateMkeyIn, ObjectIn, ObjectOut, QpIn};
use umlx5_hw::cq::{CONSUMER_RECORD, CqContext, Cqe, CqeKind, Syndrome};
use umlx5_hw::mkey::{AccessMode, MkeyContext, Rights};
use umlx5_hw::qp::{AddressPath, QpContext, RECEIVE_RECORD, RNR_RETRY_FOREVER, SEND_RECORD};
use umlx5_hw::wqe::{
    AtomicSegment, BLOCK, ControlSegment, DataSegment, Opcode, RemoteSegment, SEGMENT, SendFlags,
};
use umlx5_hw::{Cqn, Dma, Mkey, PAGE_SIZE, Pdn, Qpn};
use umlx5_wire::roce;
use zerocopy::{FromBytes, IntoBytes};

use crate::Interface;
use crate::engine::{Engine, Runner};
use crate::model::Choice;
use crate::roce::{Destination, Medium, Received};

/// As many as the rings hold.
const REQUESTS: usize = 256;
const SLOT: usize = 20 << 10;
const MTU_256: u8 = 1;
const STEP: Duration = Duration::from_micros(500);

/// The packets on their way to one card, in the order in which they will come.
type Cable = Arc<Mutex<Vec<Vec<u8>>>>;

/// How many packets in a hundred meet each mishap.
#[derive(Clone, Copy)]
struct Weather {
    lost: u8,
    repeated: u8,
    delayed: u8,
    damaged: u8,
}

struct Network {
    ends: [SocketAddr; 2],
    cables: [Cable; 2],
    weather: Weather,
    random: Rng,
}

impl Medium for Network {
    fn source(&self) -> SocketAddr {
        self.ends[0]
    }

    fn batch_limit(&self) -> usize {
        16
    }

    fn room(&self) -> usize {
        1 << 20
    }

    fn send(&mut self, _: Destination, packets: &[u8], packet_size: usize) {
        let (mut cable, random) = (self.cables[1].lock().unwrap(), &mut self.random);
        for packet in packets.chunks(packet_size) {
            let Weather { lost, repeated, delayed, damaged } = self.weather;
            let [lost, repeated, delayed, damaged] =
                [lost, repeated, delayed, damaged].map(|chance| random.u8(..100) < chance);
            let mut packet = packet.to_vec();
            match damaged {
                true if random.bool() => packet.truncate(random.usize(..packet.len())),
                true => *packet.last_mut().unwrap() ^= 1,
                false => {}
            }
            for _ in 0..usize::from(!lost) + usize::from(repeated) {
                let overtaken = if delayed { random.usize(..=cable.len().min(9)) } else { 0 };
                let place = cable.len() - overtaken;
                cable.insert(place, packet.clone());
            }
        }
    }

    fn receive(&mut self, buffer: &mut [u8]) -> Option<Received> {
        let mut cable = self.cables[0].lock().unwrap();
        let packet = (!cable.is_empty()).then(|| cable.remove(0))?;
        buffer[..packet.len()].copy_from_slice(&packet);
        Some(Received { source: self.ends[1], length: packet.len(), packet_size: packet.len() })
    }
}

/// Whole pages that last as long as the test's process.
fn memory(length: usize) -> Dma {
    let start = vec![0_u8; length + PAGE_SIZE].leak().as_mut_ptr().expose_provenance();
    // SAFETY: the memory is never freed, and no reference to it is kept.
    unsafe { Dma::new(start.next_multiple_of(PAGE_SIZE), length) }
}

fn bytes_at(memory: &Dma, offset: usize, length: usize) -> Vec<u8> {
    (offset..offset + length).map(|at| memory.read(at)).collect()
}

fn execute(engine: &mut Engine, mailbox: &[u8], ring: Option<&Dma>) -> u32 {
    let pages = ring
        .iter()
        .flat_map(|ring| (0..ring.length()).step_by(PAGE_SIZE).map(|at| ring.address() + at));
    let input: Vec<u8> =
        mailbox.iter().copied().chain(pages.flat_map(usize::to_be_bytes)).collect();
    let mut output = [0; size_of::<ObjectOut>()];
    engine.execute(&input, &mut output).unwrap();
    ObjectOut::read_from_bytes(&output).unwrap().number()
}

/// A card with one queue pair. Request `n` moves bytes between the slots `n` of two such hosts.
struct Host {
    engine: Engine,
    address: IpAddr,
    qpn: Qpn,
    key: Mkey,
    rings: Dma,
    completions: Dma,
    records: Dma,
    /// It never changes.
    source: Dma,
    /// Where its own reads and atomic operations land, and where the peer's sends and writes do.
    fetched: Dma,
    landed: Dma,
    counter: Dma,
    polled: u32,
    _fabric: tempfile::TempDir,
}

impl Host {
    fn new(network: Network, now: Instant) -> Self {
        let (directory, address) = (tempfile::tempdir().unwrap(), network.ends[0].ip());
        let fabric = Fabric::open(Some(directory.path()), &Settings::default()).unwrap();
        let interface = Interface { address, name: String::new(), index: 0, mtu: MTU_256 };
        let caps = Choice::default().capabilities().on(Some(&interface));
        let mut engine = Engine::new(&Arc::new(Member::join(&fabric, 0).unwrap()), 0, caps, now);
        let (mut bytes, mut random) = (vec![0; REQUESTS * SLOT], network.random.clone());
        engine.plug_in(Box::new(network));

        let [pd, page] = [Command::ALLOC_PD, Command::ALLOC_UAR].map(|command| {
            execute(&mut engine, ObjectIn::new().with_command(command).as_bytes(), None)
        });
        let key = MkeyContext::new().with_access_mode(AccessMode::PA).with_length64(true);
        let key = key.with_pd(Pdn(pd)).with_qpn(Qpn::ANY).with_rights(Rights::all());
        let key = CreateMkeyIn::new().with_command(Command::CREATE_MKEY).with_context(key);
        let key = Mkey::new(execute(&mut engine, key.as_bytes(), None), 0);

        let (completions, records) = (memory(2 * REQUESTS * size_of::<Cqe>()), memory(16));
        let cq = CqContext::new()
            .with_log_size(9)
            .with_uar_page(page)
            .with_record_address(records.address() + 8);
        let cq = CreateCqIn::new().with_command(Command::CREATE_CQ).with_context(cq);
        let cq = Cqn(execute(&mut engine, cq.as_bytes(), Some(&completions)));

        let rings = memory(REQUESTS * (SEGMENT + BLOCK));
        let qp = QpContext::new()
            .with_pd(Pdn(pd))
            .with_uar_page(page)
            .with_send_cq(cq)
            .with_receive_cq(cq);
        let qp = qp
            .with_log_send_size(8)
            .with_log_receive_size(8)
            .with_record_address(records.address());
        let qp = QpIn::new().with_command(Command::CREATE_QP).with_context(qp);
        let qpn = Qpn(execute(&mut engine, qp.as_bytes(), Some(&rings)));

        let [source, fetched, landed] = [(); 3].map(|()| memory(bytes.len()));
        random.fill(&mut bytes);
        source.write(0, &bytes[..]);
        let (counter, polled, _fabric) = (memory(8), 0, directory);
        Self {
            engine,
            address,
            qpn,
            key,
            rings,
            completions,
            records,
            source,
            fetched,
            landed,
            counter,
            polled,
            _fabric,
        }
    }

    fn connect(&mut self, peer: &Self, psn: u32) {
        let path = AddressPath::new().with_port(1).with_global(true).with_ack_timeout(8);
        let context = QpContext::new()
            .with_path(path.with_remote_gid(roce::gid_of(peer.address)))
            .with_remote_qpn(peer.qpn)
            .with_remote_rights(Rights::all())
            .with_mtu(MTU_256)
            .with_log_max_message(30)
            .with_send_psn(psn)
            .with_receive_psn(psn)
            .with_log_reads_sent(2)
            .with_log_reads_answered(2)
            .with_min_rnr_timer(1)
            .with_retry_count(7)
            .with_rnr_retry(RNR_RETRY_FOREVER);
        for command in [Command::RST2INIT_QP, Command::INIT2RTR_QP, Command::RTR2RTS_QP] {
            let change = QpIn::new().with_command(command).with_qpn(self.qpn).with_context(context);
            execute(&mut self.engine, change.as_bytes(), None);
        }
    }

    fn slot(&self, memory: &Dma, number: usize, length: usize) -> DataSegment {
        DataSegment::new()
            .with_key(self.key)
            .with_address(memory.address() + number * SLOT)
            .with_length(length)
    }

    fn post(&mut self, peer: &Self, number: u16, (opcode, length): (Opcode, usize)) {
        let at = usize::from(number);
        let (own, theirs) = match opcode {
            Opcode::READ => (&self.fetched, peer.source.address() + at * SLOT),
            Opcode::FETCH_ADD => (&self.fetched, peer.counter.address()),
            _ => (&self.source, peer.landed.address() + at * SLOT),
        };
        let (remote, operands) = (
            RemoteSegment::new().with_key(peer.key).with_address(theirs),
            AtomicSegment::new().with_swap_or_add(1),
        );
        let local = self.slot(own, at, length);
        let parts = [
            (opcode.has_remote_segment(), remote.as_bytes()),
            (opcode.is_atomic(), operands.as_bytes()),
            (length != 0, local.as_bytes()),
        ];
        let body: Vec<u8> =
            parts.into_iter().filter(|part| part.0).flat_map(|part| part.1).copied().collect();
        let control =
            ControlSegment::new().with_index(number).with_opcode(opcode).with_qpn(self.qpn);
        let control = control
            .with_segments(1 + body.len() / SEGMENT)
            .with_flags(SendFlags::SIGNALLED)
            .with_immediate(number.into());
        self.rings
            .write(REQUESTS * SEGMENT + at * BLOCK, &[control.as_bytes(), &body].concat()[..]);
        self.records.publish(SEND_RECORD, u32::from(number) + 1);
        self.engine.ring_doorbell(self.qpn);
    }

    fn poll(&mut self) -> Option<Cqe> {
        let cqe: Cqe = self.completions.read(self.polled as usize * size_of::<Cqe>());
        (cqe.qpn() == self.qpn).then_some(())?;
        self.polled += 1;
        self.records.publish(8 + CONSUMER_RECORD, self.polled);
        Some(cqe)
    }

    fn run(&mut self, now: Instant) {
        self.engine.core.warm_wire();
        for _ in 0..8 {
            self.engine.core.reports.completed = false;
            self.engine.pass(Runner::Poller);
        }
        self.engine.tick(now);
    }
}

fn connected(seed: u64, weather: Weather, now: Instant) -> [Host; 2] {
    let addresses = if seed.is_multiple_of(2) {
        ["10.0.0.1:1", "10.0.0.2:2"]
    } else {
        ["[fd00::1]:1", "[fd00::2]:2"]
    };
    let (ends, cables) = (addresses.map(|it| it.parse().unwrap()), <[Cable; 2]>::default());
    let [mut first, mut second] = [[0, 1], [1, 0]].map(|order: [usize; 2]| {
        let random = Rng::with_seed(2 * seed + order[0] as u64);
        let (ends, cables) = (order.map(|it| ends[it]), order.map(|it| cables[it].clone()));
        Host::new(Network { ends, cables, weather, random }, now)
    });
    let just_short_of_wrapping = 0xff_ffff - Rng::with_seed(seed).u32(..1000);
    first.connect(&second, just_short_of_wrapping);
    second.connect(&first, just_short_of_wrapping);
    [first, second]
}

/// One direction's requests, and how far they have got.
#[derive(Default)]
struct Stream {
    requests: Vec<(Opcode, usize)>,
    /// The requests that take a receive WQE.
    announced: Vec<usize>,
    posted: u16,
    receives: u16,
    completed: usize,
    received: usize,
    added: u64,
}

impl Stream {
    fn new(random: &mut Rng) -> Self {
        let opcodes = [
            Opcode::SEND_IMMEDIATE,
            Opcode::WRITE_IMMEDIATE,
            Opcode::WRITE,
            Opcode::READ,
            Opcode::FETCH_ADD,
        ];
        let request =
            |_| match (random.choice(opcodes).unwrap(), random.usize(..=SLOT) >> random.u8(..12)) {
                (Opcode::FETCH_ADD, _) => (Opcode::FETCH_ADD, 8),
                other => other,
            };
        let requests: Vec<_> = (0..REQUESTS - 1).map(request).collect();
        let announced =
            (0..requests.len()).filter(|&at| opcodes[..2].contains(&requests[at].0)).collect();
        Self { requests, announced, ..Self::default() }
    }

    /// Receives are posted late, so that some requests find none.
    fn post(&mut self, requester: &mut Host, responder: &Host, random: &mut Rng) {
        for _ in 0..random.u8(..8) {
            let Some(&request) = self.requests.get(usize::from(self.posted)) else { break };
            requester.post(responder, self.posted, request);
            self.posted += 1;
        }
        if let Some(&at) =
            self.announced.get(usize::from(self.receives)).filter(|_| random.u8(..4) == 0)
        {
            responder.rings.write(
                usize::from(self.receives) * SEGMENT,
                &responder.slot(&responder.landed, at, SLOT),
            );
            self.receives += 1;
            responder.records.publish(RECEIVE_RECORD, self.receives.into());
        }
    }

    /// Checks a request's bytes and then clears them, so that a second landing would show.
    fn complete(&mut self, cqe: &Cqe, requester: &Host, responder: &Host) {
        let (at, (opcode, length)) = (self.completed * SLOT, self.requests[self.completed]);
        assert_eq!(usize::from(cqe.wqe_counter()), self.completed);
        let (wanted, target) = match opcode {
            Opcode::FETCH_ADD => (self.added.to_ne_bytes().into(), &requester.fetched),
            Opcode::READ => (bytes_at(&responder.source, at, length), &requester.fetched),
            _ => (bytes_at(&requester.source, at, length), &responder.landed),
        };
        assert!(bytes_at(target, at, length) == wanted, "{opcode:?} of {length} bytes");
        target.write(at, &vec![0_u8; length][..]);
        (self.completed, self.added) =
            (self.completed + 1, self.added + u64::from(opcode.is_atomic()));
    }

    fn receive(&mut self, cqe: &Cqe) {
        let number = self.announced[self.received];
        assert_eq!((cqe.immediate() as usize, cqe.length()), (number, self.requests[number].1));
        self.received += 1;
    }

    fn is_done(&self) -> bool {
        (self.completed, self.received) == (self.requests.len(), self.announced.len())
    }
}

/// Real time is left far behind, so that a wait that reads it has always run out.
fn virtual_clock() -> impl Iterator<Item = Instant> {
    let start = Instant::now() + Duration::from_secs(3600);
    (0..400_000).map(move |step| start + STEP * step)
}

fn exchange(seed: u64, weather: Weather) {
    let (mut clock, mut random) = (virtual_clock(), Rng::with_seed(seed));
    let mut hosts = connected(seed, weather, clock.next().unwrap());
    let mut streams = [Stream::new(&mut random), Stream::new(&mut random)];
    while !streams.iter().all(Stream::is_done) {
        let ([this, other], [ours, theirs]) = (&mut hosts, &mut streams);
        ours.post(this, other, &mut random);
        this.run(clock.next().expect("it has stalled"));
        while let Some(cqe) = this.poll() {
            match cqe.kind() {
                CqeKind::REQUEST => ours.complete(&cqe, this, other),
                CqeKind::SEND_IMMEDIATE | CqeKind::WRITE_IMMEDIATE => theirs.receive(&cqe),
                kind => panic!("seed {seed}: {kind:?} with {:?}", cqe.syndrome()),
            }
        }
        hosts.reverse();
        streams.reverse();
    }
    clock.take(200).for_each(|now| hosts.iter_mut().for_each(|host| host.run(now)));
    for (host, peers) in hosts.iter_mut().zip(streams.iter().rev()) {
        assert_eq!((host.poll().is_some(), host.counter.read::<u64>(0)), (false, peers.added));
        let is_clear =
            |memory: &Dma| (0..memory.length()).step_by(8).all(|at| memory.read::<u64>(at) == 0);
        assert!(is_clear(&host.fetched) && is_clear(&host.landed), "seed {seed}");
        let member = &host.engine.core.member;
        assert!(weather.damaged == 0 || member.fabric().counts(0).unwrap().dropped_packets != 0);
    }
}

#[test]
fn every_byte_arrives_once_and_in_order() {
    let mixed = Weather { lost: 5, repeated: 5, delayed: 5, damaged: 1 };
    let calm = Weather { lost: 0, repeated: 0, delayed: 0, damaged: 0 };
    let weathers = [
        calm,
        mixed,
        mixed,
        Weather { lost: 10, ..calm },
        Weather { repeated: 40, delayed: 15, ..calm },
    ];
    (0..).zip(weathers.repeat(4)).for_each(|(seed, weather)| exchange(seed, weather));
}

#[test]
fn silence_uses_up_the_tries() {
    let mut clock = virtual_clock();
    let start = clock.next().unwrap();
    let [mut first, second] =
        connected(0, Weather { lost: 100, repeated: 0, delayed: 0, damaged: 0 }, start);
    first.post(&second, 0, (Opcode::WRITE, 1));
    let failure = clock.find_map(|now| {
        first.run(now);
        Some((first.poll()?.syndrome(), (now - start).as_millis() / 30))
    });
    assert_eq!(failure, Some((Syndrome::RETRY_EXCEEDED, 8)));
}
