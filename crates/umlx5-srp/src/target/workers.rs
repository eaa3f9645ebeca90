//! A channel's threads for work that may wait on a disk.

use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use umlx5::Buffer;

use super::Disk;
use super::roll::{Inbox, Message};
use super::work::Access;
use crate::{Result, lock};

const MAX_THREADS: usize = 16;

pub(super) struct Job {
    pub(super) task: usize,
    pub(super) lun: usize,
    pub(super) access: Access,
    pub(super) data: Buffer,
}

/// Threads are started as they are needed. Once this has been dropped, nothing more reaches a disk.
pub(super) struct Workers {
    /// Threads start a job only while this is here.
    jobs: Option<Arc<Sender<Job>>>,
    queue: Arc<Mutex<Receiver<Job>>>,
    threads: Vec<JoinHandle<()>>,
    unfinished: usize,
    disks: Arc<[Disk]>,
    inbox: Inbox,
}

impl Workers {
    pub(super) fn new(disks: Arc<[Disk]>, inbox: Inbox) -> Self {
        let (jobs, queue) = mpsc::channel();
        let (jobs, queue) = (Some(Arc::new(jobs)), Arc::new(Mutex::new(queue)));
        Self { jobs, queue, threads: Vec::new(), unfinished: 0, disks, inbox }
    }

    /// Its end comes as a [`Message::Performed`], upon which [`Self::note_end`] is due.
    pub(super) fn start(&mut self, job: Job) -> Result<()> {
        let Some(jobs) = &self.jobs else { return Ok(()) };
        self.unfinished += 1;
        if self.threads.len() < self.unfinished.min(MAX_THREADS) {
            let (queue, wanted) = (self.queue.clone(), Arc::downgrade(jobs));
            let (disks, inbox) = (self.disks.clone(), self.inbox.clone());
            let serve = move || {
                let next = || lock(&queue).recv().ok().filter(|_| wanted.strong_count() != 0);
                while let Some(Job { task, lun, access, mut data }) = next() {
                    let outcome = access.perform(&disks[lun], &mut data);
                    inbox.send(Message::Performed { task, data, outcome });
                }
            };
            self.threads.push(thread::Builder::new().name("srp-disk".into()).spawn(serve)?);
        }
        jobs.send(job).expect("the receiver is here too");
        Ok(())
    }

    pub(super) fn note_end(&mut self) {
        self.unfinished -= 1;
    }

    /// Drops the jobs that have not begun.
    pub(super) fn cancel(&mut self) {
        self.jobs = None;
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        self.cancel();
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}
