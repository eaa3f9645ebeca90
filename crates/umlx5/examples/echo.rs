//! Sends a message to a server and gets it back in capitals.
//!
//! The server is a thread with a device of its own, and could as well be another process.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;
use std::time::Duration;

use umlx5::{Address, CompletionQueue, Device, Op, QueuePair, QueuePairOptions};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const PATIENCE: Duration = Duration::from_secs(30);

/// Makes a queue pair with a receive posted, and connects it by swapping addresses.
fn connect(tell: Sender<Address>, hear: Receiver<Address>) -> Result<(QueuePair, CompletionQueue)> {
    let device = Device::open()?;
    let (domain, cq) = (device.domain()?, device.completion_queue(256)?);
    let qp = domain.queue_pair(&cq, &QueuePairOptions::new())?;
    qp.receive(0, domain.allocate(4096)?)?;
    tell.send(qp.address())?;
    qp.connect(hear.recv()?)?;
    Ok((qp, cq))
}

pub(crate) fn main() -> Result<()> {
    let ((to_server, from_client), (to_client, from_server)) = (channel(), channel());
    let server = thread::spawn(|| -> Result<()> {
        let (qp, cq) = connect(to_client, from_client)?;
        let request = cq.wait(PATIENCE)?;
        let (length, mut buffer) = (request.length, request.into_result()?.into_buffer()?);
        buffer[..length].make_ascii_uppercase();
        qp.post(1, Op::send(buffer).range(..length))?;
        Ok(cq.wait(PATIENCE)?.status?)
    });

    let (qp, cq) = connect(to_server, from_server)?;
    qp.post(1, Op::send(b"hello").unsignalled())?;
    let answer = cq.wait(PATIENCE)?;
    let (length, buffer) = (answer.length, answer.into_result()?.into_buffer()?);
    assert_eq!(&buffer[..length], b"HELLO");
    println!("{}", buffer[..length].escape_ascii());
    server.join().expect("the server does not panic")
}
