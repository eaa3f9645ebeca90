//! An initiator and a target that do just what a test says.

use std::collections::VecDeque;
use std::thread;

use umlx5::*;
use umlx5_srp::iu::layout::*;
use umlx5_srp::iu::{self, Data, Function, Kind, RejectReason, Reply, Response};
use umlx5_srp::scsi::{Cdb, Extent, Sense, lun_address};
use umlx5_srp::{DiskInfo, Initiator, InitiatorOptions, Target};
use zerocopy::{FromBytes, IntoBytes};

use crate::rig::*;

/// One end of a connection.
pub(crate) struct Peer {
    pub(crate) connection: Connection,
    pub(crate) domain: Domain,
    cq: CompletionQueue,
    received: VecDeque<Vec<u8>>,
}

fn parts(device: &Device) -> (Domain, CompletionQueue, QueuePair) {
    let (domain, cq) = (device.domain().unwrap(), device.completion_queue(1024).unwrap());
    let qp = domain.queue_pair(&cq, &QueuePairOptions::new().receives(256)).unwrap();
    (0..256).for_each(|_| qp.receive(0, domain.allocate(512).unwrap()).unwrap());
    (domain, cq, qp)
}

/// What Linux's initiator asks for.
pub(crate) fn linux_login(initiator: u8) -> LoginRequest {
    LoginRequest {
        formats: 6.into(),
        flags: 0x80,
        max_request: 8260.into(),
        initiator: [initiator; 16],
        immediate_offset: 68.into(),
        ..LoginRequest::default()
    }
}

pub(crate) fn extent(start: u64, blocks: u64) -> Extent {
    Extent { start, blocks }
}

pub(crate) fn header(tag: u64, cdb: Cdb) -> CommandHeader {
    CommandHeader { kind: Kind::COMMAND, tag: tag.into(), cdb: cdb.encode(), ..Default::default() }
}

impl Peer {
    /// Carries out `op`, and keeps what is received meanwhile.
    pub(crate) fn run(&mut self, op: Op<'_>) -> Result<Memory> {
        self.connection.post(1, op)?;
        loop {
            let done = self.cq.wait(PATIENCE).unwrap();
            if done.id == 1 {
                return done.into_result();
            }
            self.keep(done);
        }
    }

    fn keep(&mut self, done: Completion) {
        let length = done.length;
        if let Ok(unit) = done.into_result().and_then(Memory::into_buffer) {
            self.received.push_back(unit[..length].into());
            self.connection.receive(0, unit).unwrap();
        }
    }

    /// A peer that ends the connection on seeing `unit` may never acknowledge it.
    pub(crate) fn send(&mut self, unit: &[u8]) {
        let _ = self.run(Op::send(buffer(unit)));
    }

    pub(crate) fn try_receive(&mut self) -> Option<Vec<u8>> {
        while let Some(done) = self.cq.poll() {
            self.keep(done);
        }
        self.received.pop_front()
    }

    #[track_caller]
    pub(crate) fn stays_quiet(&mut self) {
        thread::sleep(MOMENT);
        assert_eq!(self.try_receive(), None);
    }
}

/// As an initiator.
impl Peer {
    pub(crate) fn try_log_in(
        rig: &Rig,
        target: &Target,
        login: LoginRequest,
    ) -> Result<(Self, LoginResponse), RejectReason> {
        let (domain, cq, qp) = parts(&rig.near);
        match rig.near.connect(qp, target.address(), login.as_bytes()).wait(PATIENCE) {
            Ok(connection) => {
                let response =
                    LoginResponse::read_from_prefix(connection.private_data()).unwrap().0;
                Ok((Self { connection, domain, cq, received: VecDeque::new() }, response))
            }
            Err(Rejected { error: Error::Refused { private_data, .. }, .. }) => {
                let rejection = LoginRejection::read_from_prefix(&private_data).unwrap().0;
                assert_eq!((rejection.kind, rejection.tag), (Kind::LOGIN_REJECTION, login.tag));
                Err(RejectReason(rejection.reason.get()))
            }
            Err(other) => panic!("{other}"),
        }
    }

    /// Logs in, and takes the first disk's unit attention.
    pub(crate) fn log_in(rig: &Rig, target: &Target, initiator: u8) -> Self {
        let mut peer = Self::try_log_in(rig, target, linux_login(initiator)).unwrap().0;
        assert_eq!(peer.sense_of(Cdb::TestUnitReady), Some(Sense::POWER_ON));
        peer
    }

    #[track_caller]
    pub(crate) fn reply(&mut self) -> Reply {
        Reply::decode(&eventually(|| self.try_receive())).unwrap()
    }

    #[track_caller]
    pub(crate) fn response(&mut self) -> Response {
        match self.reply() {
            Reply::Response(response) => response,
            other => panic!("{other:?}"),
        }
    }

    pub(crate) fn expose(&self, bytes: &[u8]) -> Region {
        self.domain.register(buffer(bytes), Access::READ | Access::WRITE).unwrap()
    }

    /// Sends a command with a direct descriptor, or with none.
    pub(crate) fn start(&mut self, header: CommandHeader, data: Option<Remote>) {
        let (mut unit, out) = (Vec::new(), Cdb::decode(&header.cdb).is_ok_and(Cdb::sends_data));
        iu::encode_command(&mut unit, header, out, data.as_slice(), None, 0);
        self.send(&unit);
    }

    /// Runs a command on a buffer that holds `bytes`, and returns what that holds afterwards.
    pub(crate) fn command(&mut self, header: CommandHeader, bytes: &[u8]) -> (Response, Vec<u8>) {
        let region = (!bytes.is_empty()).then(|| self.expose(bytes));
        self.start(header, region.as_ref().map(|region| region.remote()));
        let response = self.response();
        assert_eq!((response.tag, response.credits), (header.tag.get(), 1));
        (response, region.map_or(Vec::new(), |region| region.deregister().unwrap().into()))
    }

    pub(crate) fn sense_of(&mut self, cdb: Cdb) -> Option<Sense> {
        self.command(header(1, cdb), &[]).0.sense
    }

    pub(crate) fn manage(&mut self, tag: u64, function: Function, lun: u16, task: u64) {
        let (kind, tag, lun, task) = (Kind::MANAGEMENT, tag.into(), lun_address(lun), task.into());
        self.send(Management { kind, tag, lun, function, task, ..Default::default() }.as_bytes());
    }
}

/// A target that answers what an initiator asks at login, and leaves the rest to the test.
pub(crate) struct Stage {
    pub(crate) listener: Listener,
    pub(crate) device: Device,
    pub(crate) disk: DiskInfo,
    pub(crate) credits: u32,
    pub(crate) max_request: u32,
}

/// A command as such a target sees it.
#[derive(Debug)]
pub(crate) struct Seen {
    pub(crate) tag: u64,
    pub(crate) cdb: Cdb,
    pub(crate) pieces: Vec<Remote>,
    /// Where its table is, if that had to be fetched.
    pub(crate) table: Option<Remote>,
}

impl Stage {
    pub(crate) fn new(rig: &Rig) -> Self {
        let (listener, disk) =
            (rig.far.listen("127.0.0.1:0").unwrap(), Ram::new().disk(1).info().clone());
        Self { listener, device: rig.far.clone(), disk, credits: 128, max_request: 8260 }
    }

    pub(crate) fn connect(&self, rig: &Rig, options: &InitiatorOptions) -> (Initiator, Peer) {
        thread::scope(|scope| {
            let peer = scope.spawn(|| self.accept());
            (
                options.connect(&rig.near, self.listener.local_address()).unwrap(),
                peer.join().unwrap(),
            )
        })
    }

    /// Takes the next login of `disk`, in which nothing may end.
    pub(crate) fn reconnect(&self, disk: &mut Initiator) -> Peer {
        thread::scope(|scope| {
            let peer = scope.spawn(|| self.accept());
            eventually(|| {
                assert!(disk.poll().is_none());
                peer.is_finished().then_some(())
            });
            peer.join().unwrap()
        })
    }

    fn accept(&self) -> Peer {
        let (request, (domain, cq, qp)) =
            (self.listener.wait(PATIENCE).unwrap(), parts(&self.device));
        let response = LoginResponse {
            kind: Kind::LOGIN_RESPONSE,
            credits: self.credits.into(),
            max_request: self.max_request.into(),
            max_response: 128.into(),
            ..Default::default()
        };
        let connection = request.accept(qp, response.as_bytes()).unwrap();
        let mut peer = Peer { connection, domain, cq, received: VecDeque::new() };
        loop {
            let unit = eventually(|| peer.try_receive());
            let seen = peer.see(&unit);
            let answer = match seen.cdb {
                Cdb::Inquiry { page: None, .. } => DiskInfo::inquiry(Some(&self.disk)),
                Cdb::Inquiry { page: Some(page), .. } => self.disk.page(page).unwrap(),
                Cdb::ModeSense { .. } => vec![3, 0, u8::from(self.disk.fua) << 4, 0],
                _ => self.disk.capacity(),
            };
            peer.run(Op::write(buffer(&answer), seen.pieces[0])).unwrap();
            peer.answer(seen.tag);
            if matches!(seen.cdb, Cdb::Inquiry { page, .. } if page.as_ref() == DiskInfo::PAGES.last())
            {
                return peer;
            }
        }
    }
}

pub(crate) fn unit_of(response: Response) -> Vec<u8> {
    let mut unit = Vec::new();
    response.encode(&mut unit);
    unit
}

pub(crate) fn good(tag: u64) -> Response {
    Response { tag, credits: 1, ..Response::default() }
}

/// As a target.
impl Peer {
    fn see(&mut self, unit: &[u8]) -> Seen {
        let Ok(iu::Request::Command(command)) = iu::Request::decode(unit, None) else {
            panic!("not a command: {unit:x?}");
        };
        let cdb = Cdb::decode(&command.header.cdb).unwrap();
        let (list, table) = match command.buffers.unwrap()[usize::from(!cdb.sends_data())] {
            Data::Listed(list) => (list.as_bytes().to_vec(), None),
            Data::Table(indirect) => {
                (self.fetch(&[indirect.table.into()]).unwrap(), Some(indirect.table.into()))
            }
            Data::Immediate(_) => panic!("immediate data was not agreed"),
        };
        let pieces = <[Descriptor]>::ref_from_bytes(&list).unwrap().iter().map(|&it| it.into());
        Seen { tag: command.header.tag.get(), cdb, pieces: pieces.collect(), table }
    }

    /// Drives `disk` until it sends something. Nothing may end meanwhile.
    #[track_caller]
    pub(crate) fn unit_from(&mut self, disk: &mut Initiator) -> Vec<u8> {
        eventually(|| {
            assert!(disk.poll().is_none());
            self.try_receive()
        })
    }

    #[track_caller]
    pub(crate) fn command_from(&mut self, disk: &mut Initiator) -> Seen {
        let unit = self.unit_from(disk);
        self.see(&unit)
    }

    pub(crate) fn fetch(&mut self, pieces: &[Remote]) -> Result<Vec<u8>> {
        let read = |&piece: &Remote| self.run(Op::read(buffer(&vec![0; piece.length]), piece));
        Ok(pieces
            .iter()
            .map(read)
            .map(|read| read.map(contents))
            .collect::<Result<Vec<_>>>()?
            .concat())
    }

    pub(crate) fn answer(&mut self, tag: u64) {
        self.send(&unit_of(good(tag)));
    }
}

#[track_caller]
pub(crate) fn is_denied<T: std::fmt::Debug>(outcome: Result<T>) {
    assert!(
        matches!(&outcome, Err(Error::Failed(it)) if it.status == Status::RemoteAccess),
        "{outcome:?}"
    );
}
