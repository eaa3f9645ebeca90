//! One NBD connection, on a socket that never blocks.
//!
//! It is read only while its requests hold little memory, and a write starts only once all of its
//! payload has come.

use std::collections::VecDeque;
use std::io::{self, IoSlice, Read};
use std::ops::Range;
use std::os::unix::net::UnixStream;

use rustix::event::PollFlags;
use rustix::net::{SendAncillaryBuffer, SendFlags};
use umlx5::Buffer;
use zerocopy::{FromBytes, IntoBytes};

use super::jobs::{Job, Jobs};
use super::wire::{
    Command, Errno, GREETING, MAX_MESSAGE, MAX_PAYLOAD, Offer, REPLY_MAGIC, REQUEST_MAGIC,
    ReplyHeader, RequestHeader, Stage,
};

const INPUT: usize = 4 * MAX_MESSAGE;
/// No request is taken while the others, and their replies, weigh this much.
const MEMORY: usize = 3 << 20;
/// The kernel doubles it, or grants as much as it allows. More would only spill out of the caches.
const SOCKET_BUFFER: usize = 512 << 10;
/// What a request weighs besides its data.
const OVERHEAD: usize = 16 << 10;
const SLICES: usize = 128;

enum Output {
    Negotiation(Vec<u8>),
    Header(ReplyHeader),
    Data(Buffer),
}

impl Output {
    fn bytes(&self) -> &[u8] {
        match self {
            Self::Negotiation(bytes) => bytes,
            Self::Header(header) => header.as_bytes(),
            Self::Data(buffer) => buffer,
        }
    }

    fn weight(&self) -> usize {
        if let Self::Data(buffer) = self { buffer.len() } else { OVERHEAD }
    }
}

/// A request whose payload, if any, is coming. That of a refused one has no buffers, and is dropped.
struct Upload {
    job: Job,
    left: usize,
    /// Which buffer is being filled, and how far it is.
    place: (usize, usize),
}

impl Upload {
    fn room(&mut self) -> Option<&mut [u8]> {
        self.job.data.get_mut(self.place.0).map(|(_, buffer)| &mut buffer[self.place.1..])
    }

    fn advance(&mut self, count: usize) {
        (self.left, self.place.1) = (self.left - count, self.place.1 + count);
        if self.room().is_some_and(|room| room.is_empty()) {
            self.place = (self.place.0 + 1, 0);
        }
    }
}

pub(super) struct Client {
    pub(super) socket: UnixStream,
    stage: Stage,
    input: Box<[u8]>,
    unread: Range<usize>,
    upload: Option<Upload>,
    output: VecDeque<Output>,
    /// How much of the first output has gone.
    sent: usize,
    /// The socket was not empty, or not full, when last tried.
    pub(super) ready: PollFlags,
    /// Of its jobs and its output.
    weight: usize,
    /// No reply can reach it any more.
    pub(super) has_hung_up: bool,
    pub(super) company: Company,
}

/// What the other clients mean for one's requests.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Company {
    #[default]
    None,
    Living,
    /// One has hung up, so this one's requests are left unread for now.
    Departing,
}

fn weight(header: &RequestHeader) -> usize {
    OVERHEAD + header.length.get().min(MAX_PAYLOAD) as usize
}

impl Client {
    pub(super) fn new(socket: UnixStream) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        rustix::net::sockopt::set_socket_send_buffer_size(&socket, SOCKET_BUFFER)?;
        let (unread, upload, output, sent, weight, has_hung_up, company) = Default::default();
        let (stage, input, ready) = (Stage::Greeted, vec![0; INPUT].into(), PollFlags::OUT);
        let mut client = Self {
            socket,
            stage,
            input,
            unread,
            upload,
            output,
            sent,
            ready,
            weight,
            has_hung_up,
            company,
        };
        client.queue(Output::Negotiation(GREETING.into()));
        Ok(client)
    }

    fn queue(&mut self, output: Output) {
        if !output.bytes().is_empty() {
            self.weight += output.weight();
            self.output.push_back(output);
        }
    }

    fn takes_input(&self) -> bool {
        let is_open = match self.stage {
            Stage::Over => false,
            Stage::Transmission => self.company != Company::Departing,
            _ => true,
        };
        is_open && (self.upload.is_some() || self.weight < MEMORY)
    }

    /// What it waits for on its socket.
    pub(super) fn interest(&self) -> PollFlags {
        let mut interest = PollFlags::empty();
        interest.set(PollFlags::IN, self.takes_input());
        interest.set(PollFlags::OUT, !self.output.is_empty());
        interest
    }

    pub(super) fn is_finished(&self) -> bool {
        self.stage == Stage::Over && self.weight == 0
    }

    /// Starts the requests that have come, as those of the client `index`. Says whether any bytes had.
    pub(super) fn receive(&mut self, index: usize, offer: &Offer, jobs: &mut Jobs) -> bool {
        let mut moved = false;
        while self.takes_input() {
            let has_parsed = self.parse(index, offer, jobs);
            if !has_parsed && !self.read() {
                break;
            }
            moved = true;
            // Only a look at the sockets tells whether another client hung up before this was sent.
            if !has_parsed && self.company != Company::None && !self.unread.is_empty() {
                break;
            }
        }
        moved
    }

    fn read(&mut self) -> bool {
        if !self.ready.contains(PollFlags::IN) {
            return false;
        }
        self.input.copy_within(self.unread.clone(), 0);
        self.unread = 0..self.unread.len();
        // Much of a payload goes straight to where the target will fetch it.
        let mut upload =
            self.upload.as_mut().filter(|it| it.left >= MAX_MESSAGE && !it.job.data.is_empty());
        let direct = upload.as_mut().and_then(|upload| upload.room());
        let room = direct.unwrap_or(&mut self.input[self.unread.end..]);
        let count = match (&self.socket).read(room) {
            Ok(count @ 1..) => count,
            Err(error) if is_temporary(&error) => 0,
            _ => {
                self.stage = Stage::Over;
                0
            }
        };
        self.ready.set(PollFlags::IN, count == room.len());
        match upload {
            Some(upload) => upload.advance(count),
            None => self.unread.end += count,
        }
        count != 0
    }

    /// Takes the next message, or some of a payload, from what has been read. Says whether it could.
    fn parse(&mut self, index: usize, offer: &Offer, jobs: &mut Jobs) -> bool {
        let input = &self.input[self.unread.clone()];
        if let Some(Upload { job, .. }) = self.upload.take_if(|upload| upload.left == 0) {
            self.weight += weight(&job.header);
            jobs.start(job);
        } else if let Some(upload) = &mut self.upload {
            let mut count = input.len().min(upload.left);
            if let Some(room) = upload.room() {
                count = count.min(room.len());
                room[..count].copy_from_slice(&input[..count]);
            }
            upload.advance(count);
            self.unread.start += count;
            return count != 0;
        } else if self.stage == Stage::Transmission {
            let Ok((header, _)) = RequestHeader::read_from_prefix(input) else { return false };
            self.unread.start += size_of::<RequestHeader>();
            let mut job =
                Job::new(index, header, offer.check(&header).err().unwrap_or(Errno::NONE));
            if header.magic != REQUEST_MAGIC || job.command() == Command::DISCONNECT {
                self.stage = Stage::Over;
                return true;
            }
            let left =
                if job.command() == Command::WRITE { header.length.get() as usize } else { 0 };
            if left != 0 && job.error == Errno::NONE {
                jobs.make_room(&mut job);
            }
            self.upload = Some(Upload { job, left, place: (0, 0) });
        } else {
            let mut answer = Vec::new();
            let Some((length, next)) = offer.negotiate(self.stage, input, &mut answer) else {
                return false;
            };
            (self.unread.start, self.stage) = (self.unread.start + length, next);
            self.queue(Output::Negotiation(answer));
        }
        true
    }

    pub(super) fn reply(&mut self, job: Job) {
        self.weight -= weight(&job.header);
        let (magic, error) = (REPLY_MAGIC.into(), job.error.0.into());
        self.queue(Output::Header(ReplyHeader { magic, error, cookie: job.header.cookie }));
        if job.error == Errno::NONE {
            job.into_answer().for_each(|buffer| self.queue(Output::Data(buffer)));
        }
    }

    /// Sends as much as the socket takes, and says whether it took any.
    pub(super) fn send(&mut self) -> bool {
        if self.output.is_empty() || !self.ready.contains(PollFlags::OUT) {
            return false;
        }
        let (mut slices, mut offered) = ([IoSlice::new(&[]); SLICES], 0);
        for (place, (slice, output)) in slices.iter_mut().zip(&self.output).enumerate() {
            *slice = IoSlice::new(&output.bytes()[if place == 0 { self.sent } else { 0 }..]);
            offered += slice.len();
        }
        let (slices, nothing) =
            (&slices[..self.output.len().min(SLICES)], &mut SendAncillaryBuffer::default());
        let count = match rustix::net::sendmsg(&self.socket, slices, nothing, SendFlags::NOSIGNAL) {
            Ok(count) => count,
            Err(errno) if is_temporary(&errno.into()) => 0,
            // Nobody is left to read it.
            Err(_) => {
                self.stage = Stage::Over;
                offered
            }
        };
        self.ready.set(PollFlags::OUT, count == offered);
        self.sent += count;
        while let Some(output) =
            self.output.pop_front_if(|output| output.bytes().len() <= self.sent)
        {
            self.sent -= output.bytes().len();
            self.weight -= output.weight();
        }
        count != 0
    }
}

fn is_temporary(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted)
}
