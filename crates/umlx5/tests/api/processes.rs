//! Two processes. The second is this test again, with the fabric in its environment.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::process::Command;
use std::{env, thread};

use umlx5::*;
use xtask::job::Job;

use crate::rig::{End, PAGE, contents, pattern, real_card};

const SOCKET_VAR: &str = "UMLX5_TEST_SOCKET";
const LENGTH: usize = 300_000;

fn connect(domain: &Domain, mut socket: UnixStream) -> End {
    let end = End::new(domain, &QueuePairOptions::new().fast_pool(1, 128));
    writeln!(socket, "{}", end.qp.address()).unwrap();
    let peer = BufReader::new(socket).lines().next().unwrap().unwrap();
    end.qp.connect(peer.parse().unwrap()).unwrap();
    end
}

/// Runs `parent` here, and `child` in a process that opens the default device.
fn in_two_processes(parent: fn(&Domain, &End, Job), child: fn(&Domain, &End)) {
    let real = real_card().map(|name| Device::options().name(name));
    if let Some(socket) = env::var_os(SOCKET_VAR) {
        let domain = real.unwrap_or_default().open().unwrap().domain().unwrap();
        assert!(!domain.device().capabilities().fmr, "the card should be the fabric's");
        return child(&domain, &connect(&domain, UnixStream::connect(Path::new(&socket)).unwrap()));
    }
    let folder = tempfile::tempdir().unwrap();
    let (fabric, socket) = (folder.path().join("fabric"), folder.path().join("socket"));
    let device =
        real.unwrap_or(Device::options().fabric(&fabric).card("connect-ib")).open().unwrap();
    let (domain, listener) = (device.domain().unwrap(), UnixListener::bind(&socket).unwrap());
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", thread::current().name().unwrap()]);
    command.envs(real_card().is_none().then_some(("UMLX5_FABRIC", fabric)));
    let job = Job::start(command.env(SOCKET_VAR, socket)).unwrap();
    listener.set_nonblocking(true).unwrap();
    let (socket, _) = crate::rig::eventually(|| listener.accept().ok());
    parent(&domain, &connect(&domain, socket), job);
}

fn tell(end: &End, remote: Remote) {
    end.run(Op::send(&remote.to_bytes()));
}

fn hear(end: &End) -> Remote {
    end.qp.receive(0, Buffer::from(vec![0; Remote::BYTES])).unwrap();
    Remote::from_bytes(end.done().into_buffer().unwrap()[..].try_into().unwrap())
}

#[test]
fn a_peer_reaches_shared_private_and_mapped_memory() {
    in_two_processes(
        |domain, end, job| {
            for mut buffer in [domain.allocate(LENGTH).unwrap(), vec![0; LENGTH].into()] {
                buffer.copy_from_slice(&pattern(LENGTH, 1));
                let region = domain.register(buffer, Access::READ | Access::WRITE).unwrap();
                tell(end, region.remote());
                assert_eq!(hear(end), region.remote());
                assert!(contents(&region) == pattern(LENGTH, 2));
            }
            let mut mapping = end.map(domain.allocate(LENGTH).unwrap(), Access::WRITE);
            tell(end, mapping.remotes()[0]);
            end.qp.receive(0, Memory::None).unwrap();
            mapping.note_invalidation(&end.next()).unwrap();
            assert!(
                mapping.into_memory().unwrap().into_buffer().unwrap()[..] == pattern(LENGTH, 3)
            );
            let outcome = job.finish().unwrap();
            assert!(outcome.status.success(), "{outcome}");
        },
        |_, end| {
            for _ in 0..2 {
                let remote = hear(end);
                assert!(end.read(&[remote]) == pattern(LENGTH, 1));
                end.run(Op::write(Buffer::from(pattern(LENGTH, 2)), remote));
                tell(end, remote);
            }
            let remote = hear(end);
            end.run(Op::write(Buffer::from(pattern(LENGTH, 3)), remote));
            end.run(Op::send_with_invalidate(b"", remote.key));
        },
    );
}

#[test]
fn a_killed_peer_fails_the_request_and_returns_its_buffer() {
    in_two_processes(
        |_, end, job| {
            hear(end);
            drop(job);
            end.qp.post(0, Op::send(Buffer::from(pattern(LENGTH, 1)))).unwrap();
            let done = end.next();
            assert_eq!(done.status.unwrap_err().status, Status::RetryExceeded);
            assert!(done.memory.into_buffer().unwrap()[..] == pattern(LENGTH, 1));
        },
        |_, end| {
            tell(end, Remote::default());
            thread::sleep(crate::rig::PATIENCE);
        },
    );
}

/// The test runs again in a mount namespace of its own, with the fabric on a file system of 16 MiB.
#[test]
fn buffers_are_private_once_the_fabric_is_short_of_room() {
    const SMALL_VAR: &str = "UMLX5_TEST_SMALL";
    const MIB: usize = 1 << 20;
    if env::var_os(SMALL_VAR).is_some() {
        let rig = crate::rig::Rig::new();
        let regions = [MIB; 24].into_iter().chain([32 * MIB]).map(|length| {
            let mut buffer = rig.near.allocate(length).unwrap();
            buffer[length - PAGE..].copy_from_slice(&pattern(PAGE, 1));
            rig.near.register(buffer, Access::READ).unwrap()
        });
        let (regions, (_near, far)) = (Vec::from_iter(regions), rig.connect());
        for region in &regions {
            assert!(far.read(&[region.slice(region.len() - PAGE..).remote()]) == pattern(PAGE, 1));
        }
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let in_small_folder = |program: &Path| {
        let mut command = Command::new("unshare");
        command.args([
            "-Urm",
            "sh",
            "-c",
            r#"mount -t tmpfs -o size=16m x "$TMPDIR" && exec "$@""#,
        ]);
        command.arg("sh").arg(program).env("TMPDIR", folder.path()).env(SMALL_VAR, "1");
        command
    };
    if !in_small_folder("true".as_ref()).output().is_ok_and(|output| output.status.success()) {
        return writeln!(std::io::stderr(), "skipped: no mount namespace can be made").unwrap();
    }
    let mut command = in_small_folder(&env::current_exe().unwrap());
    let outcome = xtask::job::run(command.args(["--exact", thread::current().name().unwrap()]));
    assert!(outcome.unwrap().stdout.contains("1 passed"));
}
