//! Connection management, under librdmacm's own programs, perftest and the C cases in `rdmacm/`.

use std::cell::Cell;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::time::Duration;
use std::{env, fs, thread};

use anyhow::{Result, ensure};
use rustix::process::Pid;
use umlx5::{Device, Error, Op, QueuePairOptions, Remote};
use xtask::cc;
use xtask::job::{self, Job, Outcome};

use crate::sandbox::{Sandbox, Setting};

const PATIENCE: Duration = Duration::from_secs(60);

static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| {
    let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join("rdmacm");
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stock/rdmacm");
    cc::compile_connection_cases(&cc::sources_in(&folder).unwrap(), &program).unwrap();
    program
});

/// The card has few numbers to give, so that any which are not given back run out.
fn run_case(sandbox: &Sandbox, name: &str) -> Result<()> {
    let mut command = sandbox.umlx5("run --cap log_max_qp=6 --cap log_max_cq=6 --fabric fabric --");
    let outcome = job::run(command.arg(sandbox.import(&PROGRAM)?).arg(name))?;
    ensure!(outcome.stdout == format!("{name} passed\n"), "unexpected output from {outcome}");
    Ok(())
}

macro_rules! cases {
    ($($case:ident)+) => {
        $(in_settings!($case, [normal, one_core, second_rdma_core], |sandbox| {
            run_case(sandbox, stringify!($case))
        });)+
    };
}

cases! {
    parameters_reach_the_other_end
    connecting_by_gid
    connecting_to_nobody
    a_rejection_outlives_its_sender
    killed_listener
    a_thousand_cycles_leak_nothing
    destroying_under_load_leaks_nothing
    a_channel_is_readable_while_an_event_waits
    a_wait_can_be_interrupted_and_cancelled
    a_reader_outlives_its_channel
    a_cancelled_thread_may_close_a_channel
    closing_a_channel_ends_what_is_on_it
    ports_are_shared_as_in_linux
    older_and_malformed_commands
}

/// The scheduler's counts for each of a process's own threads, if it has a connection manager and all
/// of them sleep.
fn slumber(process: Pid) -> Option<Vec<String>> {
    let (mut counts, mut has_manager) = (Vec::new(), false);
    for task in fs::read_dir(format!("/proc/{}/task", process.as_raw_pid())).ok()? {
        let status = fs::read_to_string(task.ok()?.path().join("status")).ok()?;
        has_manager |= status.starts_with("Name:\tumlx5-cm");
        status.contains("State:\tS").then_some(())?;
        if !status.starts_with("Name:\tumlx5-") {
            counts.extend(status.lines().filter(|it| it.contains("switches")).map(String::from));
        }
    }
    has_manager.then_some(counts)
}

/// Starts a server, and waits until it has gone to sleep: nothing else shows that it listens.
fn serve(mut server: Command) -> Result<Job> {
    let (server, earlier) = (Job::start(&mut server)?, Cell::new(None));
    server.wait_until(|| {
        let now = slumber(server.pid());
        now.is_some() & (earlier.replace(now.clone()) == now)
    });
    Ok(server)
}

fn run_pair(server: Command, mut client: Command) -> Result<[Outcome; 2]> {
    crate::trouble::unremarked(job::finish_pair(serve(server)?, Job::start(&mut client)?)?)
}

fn stock(sandbox: &Sandbox, line: &str) -> Command {
    let mut words = line.split_whitespace();
    let mut command = sandbox.command(words.next().unwrap());
    command.args(words);
    command
}

macro_rules! pairs {
    ($($name:ident in $settings:tt: $server:literal, $client:literal => $proof:literal;)+) => {
        $(in_settings!($name, $settings, |sandbox| {
            let [server, client] = run_pair(stock(sandbox, $server), stock(sandbox, $client))?;
            let proven = server.stdout.contains($proof) || client.stdout.contains($proof);
            ensure!(proven, "no {:?} from {server}\n{client}", $proof);
            Ok(())
        });)+
    };
}

pairs! {
    rping in all: "rping -s -V -C 20", "rping -c -V -v -C 20 -a 127.0.0.1" => "rdma-ping-19";
    rping_with_its_own_queue_pair in [normal, second_rdma_core]:
        "rping -s -q -V -C 3 -a ::1", "rping -c -q -V -v -C 3 -a ::1" => "rdma-ping-2";
    ucmatose in all: "ucmatose -c 50 -m", "ucmatose -c 50 -m -s 127.0.0.1" => "data transfers complete";
    udaddy in all: "udaddy -c 5", "udaddy -c 5 -s 127.0.0.1" => "data transfers complete";
    mckey in [normal]:
        "mckey -m 239.1.2.3 -b 127.0.0.1", "mckey -m 239.1.2.3 -b 127.0.0.1 -s" => "data transfers complete";
    synchronous in [normal, second_rdma_core]: "rdma_server", "rdma_client" => "rdma_client: end 0";
    xrc in [normal, second_rdma_core]: "rdma_xserver -c x", "rdma_xclient -c x" => "rdma_xclient: end 0";
    rsockets in [normal, second_rdma_core]: "rstream -S 4096 -C 10 -I 2 -T v -T b", "rstream -S 4096 -C 10 -I 2 -T v -T b -s 127.0.0.1" => "custom";
    ib_write_bw in [normal, one_core]: "ib_write_bw -RF -n 50 -q 4", "ib_write_bw -RF -n 50 -q 4 127.0.0.1" => " 65536 ";
    ib_read_lat in [normal]: "ib_read_lat -RF -n 50", "ib_read_lat -RF -n 50 127.0.0.1" => "t_min";
    ib_atomic_bw in [normal]: "ib_atomic_bw -RF -n 50", "ib_atomic_bw -RF -n 50 127.0.0.1" => "MsgRate";
    ib_send_lat_ud in [normal]: "ib_send_lat -RF -n 50 -c UD", "ib_send_lat -RF -n 50 -c UD 127.0.0.1" => "t_min";
}

in_settings!(rping_hears_that_its_card_was_killed, [normal, second_rdma_core], |sandbox| {
    let server = serve(stock(sandbox, "rping -s"))?;
    let line = format!("fault --fabric fabric --pid {} kill-card", server.pid().as_raw_pid());
    job::run(&mut sandbox.umlx5(&line))?;
    let server = server.finish()?;
    ensure!(server.stderr.contains("detected device removal"), "{server}");
    Ok(())
});

const ROUNDS: u64 = 5;
/// The size of rping's messages: an address, a key, and a length of 32 bits.
const NOTE: usize = 16;

/// Plays `rping -s`: reads the client's first buffer, and writes that to its second.
fn serve_rping(device: &Device) -> Result<()> {
    let (domain, cq) = (device.domain()?, device.completion_queue(256)?);
    let qp = domain.queue_pair(&cq, &QueuePairOptions::new())?;
    (0..=2 * ROUNDS)
        .try_for_each(|id| qp.receive(id, domain.allocate(NOTE)?).map_err(Error::from))?;
    let connection = device.listen("0.0.0.0:7174")?.wait(PATIENCE)?.accept(qp, b"")?;
    let next = || Ok::<_, anyhow::Error>(cq.wait(PATIENCE)?.into_result()?.into_buffer()?);
    let advertised = || {
        let note = next()?;
        let widened = [&note[..12], &[0; 4], &note[12..]].concat();
        Ok::<_, anyhow::Error>(Remote::from_bytes(widened[..].try_into()?))
    };
    let go_ahead = || connection.post(0, Op::send(&[0; NOTE]).unsignalled());
    for _ in 0..ROUNDS {
        let source = advertised()?;
        connection.post(0, Op::read(domain.allocate(64)?, source))?;
        let text = next()?;
        go_ahead()?;
        connection.post(0, Op::write(text, advertised()?))?;
        next()?;
        go_ahead()?;
    }
    Ok(connection.wait_closed(PATIENCE)?)
}

/// Plays `rdma_client`: trades one message.
fn call_rdma_server(device: &Device) -> Result<()> {
    let (domain, cq) = (device.domain()?, device.completion_queue(256)?);
    let qp = domain.queue_pair(&cq, &QueuePairOptions::new())?;
    qp.receive(1, domain.allocate(16)?)?;
    let connection = device.connect(qp, "127.0.0.1:7471", b"").wait(PATIENCE)?;
    connection.post(0, Op::send(&[0; 16]).unsignalled())?;
    ensure!(cq.wait(PATIENCE)?.length == 16);
    Ok(connection.wait_closed(PATIENCE)?)
}

/// The Rust side is this test again, so that it is the same unprivileged user. It is on the second of
/// two cards, and the stock program on the first.
#[test]
fn the_rust_api_serves_and_calls_stock_programs() -> Result<()> {
    if let Ok(role) = env::var("UMLX5_TEST_ROLE") {
        let device = Device::options().device(1).open()?;
        return if role == "server" { serve_rping(&device) } else { call_rdma_server(&device) };
    }
    for setting in [Setting::normal(), Setting::second_rdma_core()].into_iter().flatten() {
        let sandbox = Sandbox::with(setting)?;
        let (fabric, test) = (sandbox.path("fabric"), sandbox.import(&env::current_exe()?)?);
        let stock = |line: &str| {
            let mut command = sandbox.umlx5("run --devices 2 --fabric");
            command.arg(&fabric).arg("--").args(line.split_whitespace());
            command
        };
        let rust = |role: &str| {
            let mut command = sandbox.outside(&test);
            command.env("UMLX5_FABRIC", &fabric).env("UMLX5_TEST_ROLE", role);
            command.arg("--exact").args(thread::current().name());
            command
        };
        job::run(&mut stock("true"))?;
        let [_, client] =
            run_pair(rust("server"), stock(&format!("rping -c -V -v -C {ROUNDS} -a 127.0.0.1")))?;
        ensure!(client.stdout.contains("rdma-ping-4"), "{client}");
        let [server, _] = run_pair(stock("rdma_server"), rust("client"))?;
        ensure!(server.stdout.contains("end 0"), "{server}");
    }
    Ok(())
}
