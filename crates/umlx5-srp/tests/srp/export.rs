//! The NBD export, under a client that sends whatever it is told to.

use std::fs;
use std::io::{ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use umlx5_srp::nbd::Export;
use umlx5_srp::nbd::wire::*;
use umlx5_srp::{Disk, Target};
use zerocopy::{FromBytes, IntoBytes};

use crate::rig::*;

struct Served {
    export: Arc<Export>,
    thread: Option<JoinHandle<()>>,
    ram: Ram,
    _target: Target,
    _rig: Rig,
}

impl Served {
    fn new(block_size: usize) -> Self {
        let (rig, ram) = (Rig::new(), Ram::new());
        let blocks = (SIZE / block_size) as u64;
        let target = rig.serve(vec![Disk::new(ram.clone(), block_size, blocks, 1).unwrap()]);
        let export = Arc::new(Export::bind(rig.folder.path().join("socket")).unwrap());
        let (served, disk) = (export.clone(), rig.attach(&target));
        let thread = Some(thread::spawn(move || served.serve(disk).unwrap()));
        Self { export, thread, ram, _target: target, _rig: rig }
    }

    fn greeted(&self) -> Client {
        let mut client = Client(UnixStream::connect(self.export.path()).unwrap());
        client.0.set_read_timeout(Some(PATIENCE)).unwrap();
        assert_eq!(client.take(18), GREETING);
        client.put(&[0, 0, 0, 1]);
        client
    }

    fn client(&self) -> Client {
        let mut client = self.greeted();
        client.choose(Choice::EXPORT_NAME, &[]);
        assert_eq!(client.take(134)[..10], [0, 0, 0, 0, 0, 0x40, 0, 0, 1, 0x6d]);
        client
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        self.export.stop();
        let _ = self.thread.take().unwrap().join();
    }
}

struct Client(UnixStream);

fn request(command: Command, offset: usize, length: usize) -> RequestHeader {
    RequestHeader {
        magic: REQUEST_MAGIC.into(),
        command: command.0.into(),
        cookie: (offset as u64).into(),
        offset: (offset as u64).into(),
        length: u32::try_from(length).unwrap().into(),
        flags: 0.into(),
    }
}

impl Client {
    fn put(&mut self, bytes: &[u8]) {
        self.0.write_all(bytes).unwrap();
    }

    fn take(&mut self, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        self.0.read_exact(&mut bytes).unwrap();
        bytes
    }

    fn choose(&mut self, choice: Choice, data: &[u8]) {
        let length = u32::try_from(data.len()).unwrap().to_be_bytes();
        self.put(&[b"IHAVEOPT", &choice.0.to_be_bytes()[..], &length, data].concat());
    }

    fn answer(&mut self) -> Answer {
        let header = self.take(20);
        let [answer, length] =
            [12, 16].map(|at| u32::from_be_bytes(header[at..][..4].try_into().unwrap()));
        self.take(length as usize);
        Answer(answer)
    }

    fn reply(&mut self) -> ReplyHeader {
        ReplyHeader::read_from_bytes(&self.take(16)).unwrap()
    }

    fn run(&mut self, request: RequestHeader, payload: &[u8]) -> Errno {
        self.put(&[request.as_bytes(), payload].concat());
        let reply = self.reply();
        assert_eq!((reply.magic.get(), reply.cookie), (REPLY_MAGIC, request.cookie));
        Errno(reply.error.get())
    }

    fn is_closed(&mut self) -> bool {
        matches!(
            self.0.read(&mut [0]).map_err(|it| it.kind()),
            Ok(0) | Err(ErrorKind::ConnectionReset)
        )
    }
}

#[test]
fn requests_of_any_size_and_place_change_exactly_their_bytes() {
    for block in [512, 4096] {
        let (served, mut random) = (Served::new(block), fastrand::Rng::with_seed(block as u64));
        let (mut client, mut model) = (served.client(), pattern(SIZE, 0));
        for step in 0..200 {
            let most = 1 << random.u32(..=22);
            let length = random.usize(..=most);
            let offset = random.usize(..=SIZE - length);
            let command =
                [Command::READ, Command::WRITE, Command::WRITE_ZEROES, Command::TRIM][step % 4];
            let payload = pattern(if command == Command::WRITE { length } else { 0 }, step as u64);
            assert_eq!(client.run(request(command, offset, length), &payload), Errno::NONE);
            let whole = offset.next_multiple_of(block)..(offset + length) / block * block;
            match command {
                Command::READ => assert!(client.take(length) == model[offset..][..length]),
                Command::WRITE => model[offset..][..length].copy_from_slice(&payload),
                Command::WRITE_ZEROES => model[offset..][..length].fill(0),
                _ => model.get_mut(whole).unwrap_or_default().fill(0),
            }
            assert!(served.ram.state().bytes == model, "step {step} with blocks of {block}");
        }
    }
}

#[test]
fn writes_that_share_a_block_and_run_at_once_all_land() {
    let served = Served::new(512);
    let (mut clients, data) = ([served.client(), served.client()], pattern(3000, 1));
    for (index, piece) in data.chunks(30).enumerate() {
        clients[index % 2]
            .put(&[request(Command::WRITE, index * 30, 30).as_bytes(), piece].concat());
    }
    (0..100).for_each(|index| assert_eq!(clients[index % 2].reply().error, 0));
    assert_eq!(served.ram.state().bytes[..3000], data);
}

#[test]
fn errors_are_replies_and_the_connection_goes_on() {
    let served = Served::new(512);
    let mut client = served.client();
    let (write, block) = (request(Command::WRITE, 0, 512), &[7; 512][..]);
    for (request, payload, errno) in [
        (request(Command::WRITE, SIZE - 1, 512), block, Errno::NO_SPACE),
        (request(Command::WRITE, 0, 33 << 20), &vec![7; 33 << 20], Errno::INVALID),
        (RequestHeader { flags: 2.into(), ..write }, block, Errno::INVALID),
        (request(Command::READ, usize::MAX, 2), &[], Errno::INVALID),
        (request(Command::WRITE_ZEROES, 1, SIZE), &[], Errno::NO_SPACE),
        (request(Command(5), 0, 512), &[], Errno::INVALID),
    ] {
        assert_eq!(client.run(request, payload), errno);
    }
    for (failure, errno) in
        [(ErrorKind::StorageFull, Errno::NO_SPACE), (ErrorKind::Other, Errno::IO)]
    {
        served.ram.state().failure = Some(failure);
        assert_eq!(client.run(write, block), errno);
        assert_eq!(client.run(request(Command::READ, 0, 2 << 20), &[]), Errno::IO);
    }
    served.ram.state().failure = None;
    assert!(served.ram.is_untouched());

    let unaligned = RequestHeader { flags: flag::FUA.into(), ..request(Command::WRITE, 1, 512) };
    assert_eq!(client.run(unaligned, block), Errno::NONE);
    assert_eq!(served.ram.state().stable[1..513], *block);
    assert_eq!(client.run(write, &[8; 512]), Errno::NONE);
    assert_eq!(client.run(request(Command::FLUSH, 0, 0), &[]), Errno::NONE);
    assert_eq!(served.ram.state().stable[..512], [8; 512]);
}

#[test]
fn a_client_that_misbehaves_harms_nobody_else() {
    let served = Served::new(512);
    let mut deaf = served.client();
    deaf.put(&request(Command::READ, 0, SIZE).as_bytes().repeat(2000));
    served
        .client()
        .put(&[request(Command::WRITE, 0, 2 << 20).as_bytes(), &vec![7; 3 << 19]].concat());
    let mut garbled = served.client();
    garbled.put(&[7; 28]);
    let mut wordy = served.greeted();
    wordy.put(b"IHAVEOPT\0\0\0\x07\xff\xff\xff\xff");
    assert!(garbled.is_closed() && wordy.is_closed());

    let mut polite = served.greeted();
    for (choice, data, answer) in [
        (Choice(8), &[][..], Answer::UNSUPPORTED),
        (Choice::GO, &[0, 0, 0, 9, 0, 0], Answer::INVALID),
        (Choice::GO, &[0, 0, 0, 1, b'x', 0, 0], Answer::UNKNOWN),
        (Choice::GO, &[0; 6], Answer::INFO),
    ] {
        polite.choose(choice, data);
        assert_eq!(polite.answer(), answer);
    }
    assert_eq!([polite.answer(), polite.answer()], [Answer::INFO, Answer::ACK]);
    polite.put([request(Command::READ, 3, 9), request(Command::DISCONNECT, 0, 0)].as_bytes());
    assert_eq!(polite.take(25)[16..], pattern(12, 0)[3..]);
    assert!(polite.is_closed() && served.ram.is_untouched());
}

#[test]
fn a_dead_clients_request_never_lands_after_a_newer_write() {
    // The larger is so heavy that its client is no longer read, and the request behind it waits.
    for (length, is_new) in [(512, true), (512, false), (SIZE, true), (SIZE, false)] {
        let served = Served::new(512);
        let (mut dead, open) = (served.client(), (!is_new).then(|| served.client()));
        served.ram.state().to_stall = 1;
        dead.put([length, 512].map(|it| request(Command::WRITE_ZEROES, 0, it)).as_bytes());
        served.ram.await_stall();
        // Unlike closing, this works while a process that another test is starting has the socket.
        dead.0.shutdown(Shutdown::Both).unwrap();

        let mut client = open.unwrap_or_else(|| served.client());
        client.put(&[request(Command::WRITE, 0, 512).as_bytes(), &[7; 512]].concat());
        thread::sleep(MOMENT);
        let has_overtaken = served.ram.state().bytes[..512] == [7; 512];
        served.ram.release();
        assert!(!has_overtaken, "{length} bytes, and a new connection: {is_new}");
        assert_eq!(client.reply().error, 0);
        assert_eq!(client.run(request(Command::READ, 0, 512), &[]), Errno::NONE);
        assert_eq!(client.take(512), [7; 512]);
    }
}

#[test]
fn the_socket_is_its_owners_and_replaces_only_a_dead_one() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("socket");
    let refusal = || Export::bind(&path).err().unwrap().to_string();
    fs::write(&path, "precious").unwrap();
    assert!(refusal().contains("not a socket") && fs::read(&path).unwrap() == b"precious");
    fs::remove_file(&path).unwrap();
    let live = UnixListener::bind(&path).unwrap();
    assert!(refusal().contains("another program listens"));
    drop(live);
    // A process that another test is starting holds the listener until it executes.
    let export = eventually(|| Export::bind(&path).ok());
    assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
    drop(export);
    assert!(!path.exists());
}
