//! A descriptor from which the program reads completion or asynchronous events.
//!
//! It is a pipe of fixed-size records, each starting with the address of the library's object.
//! Destroying an object must say how many of its events were read, since the library waits until the
//! program has acknowledged exactly those, and must leave none of the others behind.

use std::collections::HashMap;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustix::fs::{Mode, OFlags};
use rustix::io::{self, Errno};
use rustix::pipe::{self, PipeFlags};
use umlx5_nic::PrivateFd;

use crate::process;

pub(crate) struct EventFile {
    /// Our own opening of the pipe, for both directions, which never blocks however the program's does.
    pipe: Arc<PrivateFd>,
    record_size: usize,
    /// How many events have been written for each object that exists.
    written: Mutex<HashMap<usize, u32>>,
}

impl EventFile {
    /// Returns the file, and the descriptor for the program.
    pub(crate) fn new(record_size: usize) -> Result<(Self, OwnedFd), Errno> {
        let (reader, _writer) = pipe::pipe_with(PipeFlags::CLOEXEC)?;
        let flags = OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let pipe = rustix::fs::open(
            format!("/proc/self/fd/{}", reader.as_raw_fd()),
            flags,
            Mode::empty(),
        )?;
        let pipe = PrivateFd::new(pipe)?;
        process::protect(&pipe)?;
        Ok((Self { pipe, record_size, written: Mutex::default() }, reader))
    }

    fn written(&self) -> MutexGuard<'_, HashMap<usize, u32>> {
        self.written.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Has each read give one record, however much it asks for. The pipe then holds only 256.
    pub(crate) fn keep_records_apart(&self) -> Result<(), Errno> {
        self.pipe.with(|pipe| rustix::fs::fcntl_setfl(pipe, OFlags::NONBLOCK | OFlags::DIRECT))
    }

    /// Starts accepting the events of `object`.
    pub(crate) fn admit(&self, object: usize) {
        self.written().insert(object, 0);
    }

    /// Queues an event of `object`. One is lost only behind the 65,536 or more that fill the largest pipe.
    pub(crate) fn push(&self, object: usize, record: &[u8]) {
        let _ = self.try_push(object, record);
    }

    /// As [`Self::push`], but fails if the pipe is full.
    pub(crate) fn try_push(&self, object: usize, record: &[u8]) -> Result<(), Errno> {
        let mut written = self.written();
        let Some(count) = written.get_mut(&object) else { return Ok(()) };
        self.pipe.with(|pipe| {
            let grow = |_| pipe::fcntl_setpipe_size(pipe, 2 * pipe::fcntl_getpipe_size(pipe)?);
            let write = || io::write(pipe, record);
            write().or_else(|errno| grow(errno).and_then(|_| write()))
        })?;
        *count = count.wrapping_add(1);
        Ok(())
    }

    /// Takes back the unread events of `object`, and returns how many the program has read.
    pub(crate) fn retire(&self, object: usize) -> u32 {
        let mut written = self.written();
        let Some(mut count) = written.remove(&object).filter(|&count| count != 0) else { return 0 };
        let waiting = self.pipe.with(|pipe| io::ioctl_fionread(pipe)).unwrap_or(0);
        let mut queued = vec![0; waiting.try_into().unwrap_or(0)];
        let length = self.pipe.with(|pipe| io::read(pipe, &mut queued)).unwrap_or(0);
        let (unread, others): (Vec<&[u8]>, Vec<&[u8]>) = queued[..length]
            .chunks(self.record_size)
            .partition(|record| record.starts_with(&object.to_ne_bytes()));
        // They fitted a moment ago, and nobody else writes.
        let _ = self.pipe.with(|pipe| io::write(pipe, &others.concat()));
        unread.iter().for_each(|_| count = count.wrapping_sub(1));
        count
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retiring_counts_what_was_read_and_keeps_the_rest_of_the_others() {
        let (file, reader) = EventFile::new(8).unwrap();
        let read = || {
            let mut record = [0; 8];
            io::read(&reader, &mut record).map(|_| usize::from_ne_bytes(record)).unwrap()
        };
        [1, 2].into_iter().for_each(|object| file.admit(object));
        // More than a new pipe holds.
        for object in [1_usize, 2].into_iter().cycle().take(20_000) {
            file.push(object, &object.to_ne_bytes());
        }
        assert_eq!([read(), read(), read()], [1, 2, 1]);
        assert_eq!(file.retire(1), 2);
        file.push(1, &1_usize.to_ne_bytes());
        assert!((1..10_000).all(|_| read() == 2));
        assert_eq!((file.retire(2), io::ioctl_fionread(&reader)), (10_000, Ok(0)));
    }
}
