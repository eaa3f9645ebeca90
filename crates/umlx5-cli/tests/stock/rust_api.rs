//! The Rust API, with no `umlx5 run`, as the client of the distribution's `ibv_*_pingpong`.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::time::Duration;
use std::{env, thread};

use anyhow::{Result, ensure};
use umlx5::{Device, Op, QueuePairOptions, Transport};
use xtask::job;

use crate::sandbox::{Sandbox, Setting};

const ROUNDS: u8 = 50;

/// The server sends from the buffer that it receives into, so each message comes back.
fn play_client(port: u16, transport: Transport, length: usize) -> Result<()> {
    let device = Device::open()?;
    let (domain, cq) = (device.domain()?, device.completion_queue(256)?);
    let qp = domain.queue_pair(&cq, &QueuePairOptions::new().transport(transport).mtu(1024))?;

    let mut socket = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
    let mut address = format!("{}\0", qp.address()).into_bytes();
    socket.write_all(&address)?;
    socket.read_exact(&mut address)?;
    socket.write_all(b"done\0")?;
    let (server, mut handle) = (String::from_utf8(address)?.parse()?, None);
    match transport {
        Transport::Datagram { key } => handle = Some(domain.address_handle(server, key)?),
        _ => qp.connect(server)?,
    }

    for round in 0..ROUNDS {
        let message: Vec<u8> = (round..=250).cycle().take(length).collect();
        qp.receive(0, domain.allocate(length)?)?;
        let send = Op::send(umlx5::Buffer::from(message.clone()));
        qp.post(1, handle.iter().fold(send, Op::to))?;
        for _ in 0..2 {
            let buffer = cq.wait(Duration::from_secs(60))?.into_result()?.into_buffer()?;
            ensure!(buffer[..] == message, "round {round} came back changed");
        }
    }
    Ok(())
}

/// The client is this test again, so that it is the same unprivileged user as the server.
fn talk_to(program: &str, transport: Transport, length: usize) -> Result<()> {
    if let Ok(port) = env::var("UMLX5_TEST_PORT") {
        return play_client(port.parse()?, transport, length);
    }
    let settings = [Setting::normal(), Setting::no_process_vm(), Setting::second_rdma_core()];
    for setting in settings.into_iter().flatten() {
        let sandbox = Sandbox::with(setting)?;
        let mut server = sandbox.command(program);
        server.args(["-n", &ROUNDS.to_string(), "-s", &length.to_string()]);
        let mut client = sandbox.outside("sh");
        client.env("UMLX5_FABRIC", sandbox.path("fabric"));
        client.args(["-c", r#"UMLX5_TEST_PORT=$3 exec "$0" --exact "$1""#]);
        client.arg(sandbox.import(&env::current_exe()?)?).args(thread::current().name());
        let [server, _] = job::run_pair(server, client)?;
        ensure!(server.stdout.contains(&format!("{ROUNDS} iters in")), "no result from {server}");
    }
    Ok(())
}

#[test]
fn talks_to_ibv_rc_pingpong() -> Result<()> {
    talk_to("ibv_rc_pingpong", Transport::Reliable, 20_000)
}

#[test]
fn talks_to_ibv_uc_pingpong() -> Result<()> {
    talk_to("ibv_uc_pingpong", Transport::Unreliable, 20_000)
}

#[test]
fn talks_to_ibv_ud_pingpong() -> Result<()> {
    talk_to("ibv_ud_pingpong", Transport::Datagram { key: 0x1111_1111 }, 1000)
}
