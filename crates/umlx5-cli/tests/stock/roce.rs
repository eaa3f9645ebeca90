//! RoCEv2, between fabrics that only UDP on loopback joins. `cargo xtask interop` has Linux as the peer.

use std::fs;
use std::net::{Ipv4Addr, UdpSocket};
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::Duration;

use anyhow::{Result, ensure};
use rustix::process::{Signal, kill_process};
use umlx5::{Device, Op, QueuePairOptions};
use xtask::job::{self, Job, Outcome};
use xtask::{capture, cc};

use crate::cases::PROGRAM;
use crate::sandbox::Sandbox;

const PORT: u16 = 4791;
const PATIENCE: Duration = Duration::from_secs(60);

/// An address on loopback that no other test has.
pub(crate) fn fresh_address() -> Ipv4Addr {
    static NEXT: AtomicU8 = AtomicU8::new(1);
    let [.., high, low] = std::process::id().to_be_bytes();
    Ipv4Addr::new(127, high | 0x80, low, NEXT.fetch_add(1, Ordering::Relaxed))
}

/// A fabric with an address of its own.
struct Host<'a> {
    sandbox: &'a Sandbox,
    address: Ipv4Addr,
}

impl<'a> Host<'a> {
    fn two(sandbox: &'a Sandbox) -> [Self; 2] {
        [(); 2].map(|()| Self { sandbox, address: fresh_address() })
    }

    fn options(&self) -> String {
        format!("run --roce {0} --fabric fabric-{0}", self.address)
    }

    fn command(&self, line: &str) -> Command {
        self.sandbox.umlx5(&format!("{} {line}", self.options()))
    }

    /// Starts a member that only holds the port, if it is the first.
    fn bystander(&self) -> Result<Job> {
        let listing = || fs::read_to_string("/proc/net/udp").unwrap_or_default();
        let local = format!("{:08X}:{PORT:04X}", self.address.to_bits().swap_bytes());
        let job = Job::start(&mut self.command("ibv_asyncwatch"))?;
        let has_thread = || {
            fs::read_dir(format!("/proc/{}/task", job.pid().as_raw_pid()))
                .is_ok_and(|tasks| tasks.count() > 2)
        };
        ensure!(job.wait_until(|| has_thread() && listing().contains(&local)));
        Ok(job)
    }

    fn counter(&self, name: &str) -> Result<u64> {
        let path = format!("/sys/class/infiniband/mlx5_0/ports/1/counters/{name}");
        Ok(job::run(&mut self.command(&format!("cat {path}")))?.stdout.trim().parse()?)
    }
}

/// Starts a case whose first process is on `near`, and whose second is on `far`.
fn start_case([near, far]: [&Host<'_>; 2], name: &str) -> Result<Job> {
    let sandbox = near.sandbox;
    let wrapper = format!("./umlx5 {} --", far.options());
    Job::start(
        near.command("--").arg(sandbox.import(&PROGRAM)?).arg(name).env("PEER_WRAPPER", wrapper),
    )
}

fn finish_case(job: Job, name: &str) -> Result<()> {
    let outcome = job.finish()?;
    ensure!(outcome.stdout == format!("{name} passed\n"), "unexpected output from {outcome}");
    Ok(())
}

macro_rules! cases {
    ($($case:ident)+) => {$(
        in_settings!($case, [normal], |sandbox| {
            let [near, far] = Host::two(sandbox);
            finish_case(start_case([&near, &far], stringify!($case))?, stringify!($case))
        });
    )+};
}

cases! {
    sends_of_every_size writes_of_every_size reads_of_every_size huge_messages zero_length_requests
    immediate_data inline_data gather_and_scatter_lists fence_waits_for_reads unsignalled_requests
    queue_pairs_share_receives atomics_from_both_sides_add_up
    send_queue_drains_and_resumes many_queue_pairs threads_with_a_queue_pair_each counters_wrap
    armed_queue_wakes_a_sleeper solicited_events responder_hears_of_an_access_error
    send_waits_for_a_receive write_with_immediate_waits_for_a_receive receiver_never_ready
    peer_becomes_ready_late wrong_queue_pair_number wrong_sequence_number peer_in_error peer_destroyed
    reset_and_reuse_after_an_error wrong_tag wrong_domain past_the_end missing_right deregistered
    long_write_past_the_end queue_pair_without_the_right receive_buffer_too_short paging_on_both_sides
    window_of_type_2 send_arrives_after_earlier_writes flag_lands_after_earlier_writes
    read_sees_earlier_writes target_makes_no_call deregistering_under_a_hammering_peer
    peer_killed_during_writes closing_unknown_descriptors duplicating_over_unknown_descriptors
}

fn run_pair([near, far]: &[Host<'_>; 2], line: &str) -> Result<[Outcome; 2]> {
    job::run_pair_at(&near.address.to_string(), near.command(line), far.command(line))
}

macro_rules! programs {
    ($($name:ident in $settings:tt $line:literal;)+) => {$(
        in_settings!($name, $settings, |sandbox| {
            let hosts = Host::two(sandbox);
            let [server, _] = run_pair(&hosts, $line)?;
            ensure!(!server.stdout.contains("invalid data"), "{server}");
            ensure!(hosts[0].counter("port_rcv_packets")? >= 200);
            Ok(())
        });
    )+};
}

programs! {
    pingpong in all "ibv_rc_pingpong -g 0 -c -n 200";
    datagrams in all "ibv_ud_pingpong -g 0 -c -n 200 -e";
    unreliable in [normal] "ibv_uc_pingpong -g 0 -c -n 200";
    write_latency in [normal] "ib_write_lat -F -n 200";
    read_bandwidth in [normal, one_core] "ib_read_bw -F -n 200 -q 4 -b";
}

in_settings!(a_peer_on_the_same_fabric_is_reached_through_memory, [normal], |sandbox| {
    let [host, _] = Host::two(sandbox);
    let line = "--pcap both.pcap ibv_rc_pingpong -g 0 -n 20";
    job::run_pair(host.command(line), host.command(line))?;
    // Both ends would record a packet that had crossed the wire.
    let sends =
        capture::decode(&sandbox.path("both.pcap"))?.into_iter().filter(|&opcode| opcode == 0);
    ensure!(sends.count() == 40);
    finish_case(
        start_case([&host, &host], "target_stopped_before_any_request")?,
        "target_stopped_before_any_request",
    )
});

in_settings!(others_carry_on_without_the_holder_of_the_port, [normal, one_core], |sandbox| {
    for signal in [None, Some(Signal::KILL), Some(Signal::STOP)] {
        let [near, far] = Host::two(sandbox);
        let (holders, name) = ([near.bystander()?, far.bystander()?], "counters_wrap");
        let case = start_case([&near, &far], name)?;
        case.wait_until(|| near.counter("port_rcv_packets").is_ok_and(|count| count > 10));
        signal.into_iter().try_for_each(|signal| {
            holders.iter().try_for_each(|it| kill_process(it.pid(), signal))
        })?;
        finish_case(case, name)?;
    }
    Ok(())
});

in_settings!(an_idle_member_takes_over_from_a_holder_that_leaves_a_child, [normal], |sandbox| {
    let [near, far] = Host::two(sandbox);
    let program = sandbox.path("forking");
    cc::compile(
        &[Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stock/programs/forking.c")],
        &program,
    )?;
    let holder = Job::start(near.command("--").arg(program))?;
    ensure!(holder.wait_until(|| sandbox.path("forked").exists()));
    let (idle, socket) = (near.bystander()?, UdpSocket::bind((far.address, 0))?);
    kill_process(holder.pid(), Signal::KILL)?;
    ensure!(idle.wait_until(|| {
        socket.send_to(b"junk", (near.address, PORT)).is_ok()
            && near.counter("port_rcv_errors").is_ok_and(|count| count > 3)
    }));
    Ok(())
});

in_settings!(junk_is_counted_and_dropped, [normal], |sandbox| {
    let [host, stranger] = Host::two(sandbox);
    let (member, socket) = (host.bystander()?, UdpSocket::bind((stranger.address, 0))?);
    for length in 0..50 {
        socket.send_to(&vec![length; length.into()], (host.address, PORT))?;
    }
    ensure!(member.wait_until(|| host.counter("port_rcv_errors").is_ok_and(|count| count == 50)));
    Ok(())
});

in_settings!(captures_decode, [normal], |sandbox| {
    let hosts = Host::two(sandbox);
    // The first, middle and last packets of sends and reads, acknowledgements, atomics and datagrams.
    for (line, wanted) in [
        ("ib_send_bw -s 10000", &[0, 1, 2, 17][..]),
        ("ib_read_bw -s 10000", &[12, 13, 14, 15]),
        ("ib_atomic_bw", &[18, 20]),
        ("ib_send_bw -s 99 -c UD", &[100]),
    ] {
        let recorded = format!("--pcap it.pcap {line} -F -n 5");
        let on_wire = || run_pair(&hosts, &recorded);
        let side = || sandbox.umlx5(&format!("run --fabric fabric {recorded}"));
        for run in [&on_wire as &dyn Fn() -> _, &|| job::run_pair(side(), side())] {
            run()?;
            let mut found = capture::decode(&sandbox.path("it.pcap"))?;
            found.sort_unstable();
            found.dedup();
            ensure!(found == wanted, "{line}: {found:?}");
        }
    }
    Ok(())
});

in_settings!(a_bad_address_is_named, [normal], |sandbox| {
    let taken = fresh_address();
    let _squatter = UdpSocket::bind((taken, PORT))?;
    for (options, complaint) in [
        (format!("--roce {taken}"), format!("UDP port 4791 of {taken} is taken")),
        ("--roce 192.0.2.99".into(), "192.0.2.99 is not an address of this machine".into()),
        ("--roce 0.0.0.0".into(), "0.0.0.0 is not an address of this machine".into()),
        ("--roce eth0".into(), "\"eth0\" is not an IPv4 or IPv6 address".into()),
        ("--roce 127.0.0.1 --devices 2".into(), "serves one card, not 2".into()),
        ("--pcap missing/file".into(), "cannot record in missing/file".into()),
    ] {
        let fabric = tempfile::tempdir_in(sandbox.path(""))?.path().to_owned();
        let mut command = sandbox.umlx5(&format!("run {options} --fabric"));
        let outcome = Job::start(command.arg(fabric).arg("true"))?.finish()?;
        ensure!(!outcome.status.success() && outcome.stderr.contains(&complaint), "{outcome}");
    }
    Ok(())
});

#[test]
fn the_rust_api_connects_across_the_wire_and_a_stranger_gets_nothing_in() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let [server, client, stranger] = [(); 3].map(|()| {
        let address = fresh_address();
        let device =
            Device::options().roce(address.into()).fabric(folder.path().join(address.to_string()));
        let device = device.open().unwrap();
        let (domain, cq) = (device.domain().unwrap(), device.completion_queue(256).unwrap());
        (address, device, domain, cq)
    });
    let options = QueuePairOptions::new().timeout(Duration::from_millis(1), 1);
    let ours = server.2.queue_pair(&server.3, &QueuePairOptions::new())?;
    ours.receive(0, server.2.allocate(8)?)?;
    let theirs = client.2.queue_pair(&client.3, &QueuePairOptions::new())?;
    let (target, listener) = (ours.address(), server.1.listen((server.0, 7000))?);
    let (_accepted, connected) = std::thread::scope(|scope| {
        let accepting = scope.spawn(|| {
            let request = listener.wait(PATIENCE)?;
            ensure!(request.peer_address().ip() == client.0);
            Ok(request.accept(ours, b"")?)
        });
        let connected = client.1.connect(theirs, (server.0, 7000), b"").wait(PATIENCE)?;
        Ok::<_, anyhow::Error>((accepting.join().unwrap()?, connected))
    })?;

    let forged = stranger.2.queue_pair(&stranger.3, &options)?;
    forged.connect(target)?;
    forged.post(0, Op::send(b"stranger"))?;
    ensure!(stranger.3.wait(PATIENCE)?.into_result().is_err());

    connected.post(0, Op::send(b"a friend"))?;
    ensure!(server.3.wait(PATIENCE)?.into_result()?.into_buffer()?[..] == *b"a friend");
    // Both of the stranger's tries were ahead of that in the socket.
    ensure!(server.1.traffic()?.dropped_packets == 2);
    Ok(())
}

in_settings!(the_back_end_for_real_cards_finds_its_way, [normal, second_rdma_core], |sandbox| {
    let [host, _] = Host::two(sandbox);
    crate::selftest::passes(host.command("./umlx5 selftest"), "mlx5_0, through rdma-core")
});

// It reads the kind of IP header from each datagram's completion.
in_settings!(ucx_rings_its_own_doorbells_between_hosts, [second_ucx], |sandbox| {
    let side = |host: Host<'_>| {
        host.command("env UCX_TLS=rc_x ucx_perftest -t tag_bw -s 100000 -n 20 -w 2")
    };
    let [server, client] = Host::two(sandbox).map(side);
    let [_, client] = job::run_pair(server, client)?;
    ensure!(client.stdout.contains("Final:") && !client.stdout.contains("UCX  ERROR"), "{client}");
    Ok(())
});
