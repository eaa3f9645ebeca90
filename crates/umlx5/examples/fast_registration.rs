//! Reads a block as a storage client does: its buffer is open to the server for one request only.

use std::time::Duration;

use umlx5::{Access, Device, Error, Op, QueuePairOptions, Remote};

const PATIENCE: Duration = Duration::from_secs(30);

pub(crate) fn main() -> Result<(), Error> {
    let device = Device::open()?;
    let (client_domain, client_cq) = (device.domain()?, device.completion_queue(512)?);
    let (server_domain, server_cq) = (device.domain()?, device.completion_queue(512)?);
    let client = client_domain.queue_pair(&client_cq, &QueuePairOptions::new().fast_pool(8, 16))?;
    let server = server_domain.queue_pair(&server_cq, &QueuePairOptions::new())?;
    client.connect(server.address())?;
    server.connect(client.address())?;
    server.receive(0, server_domain.allocate(Remote::BYTES)?)?;
    client.receive(0, client_domain.allocate(64)?)?;

    // The client maps its buffer and says where that is, without waiting in between.
    let mut mapping = client.map(client_domain.allocate(8192)?, Access::WRITE)?;
    client.post(1, Op::send(&mapping.remotes()[0].to_bytes()).unsignalled())?;

    // The server fills it, and closes it with its answer.
    let request = server_cq.wait(PATIENCE)?.into_result()?.into_buffer()?;
    let target = Remote::from_bytes(*request.first_chunk().expect("the buffer has that size"));
    let mut block = server_domain.allocate(target.length)?;
    block.fill(42);
    let mut batch = server.batch();
    batch.post(1, Op::write(block, target).unsignalled())?;
    batch.post(2, Op::send_with_invalidate(b"done", target.key))?;
    drop(batch);

    // Only with the key invalid does the client get its buffer back.
    let answer = client_cq.wait(PATIENCE)?;
    mapping.note_invalidation(&answer)?;
    answer.status?;
    let memory = match mapping.into_memory() {
        Ok(memory) => memory,
        Err(still_open) => {
            client.invalidate(2, still_open)?;
            client_cq.wait(PATIENCE)?.memory
        }
    };
    let block = memory.into_buffer()?;
    assert!(block.iter().all(|&byte| byte == 42));
    println!("read {} bytes", block.len());
    Ok(())
}
