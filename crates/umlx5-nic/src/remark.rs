//! What the card has to say to people, and who hears it.

use umlx5_hw::{Mkey, Qpn};

/// What a [`Remark`] is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Topic {
    /// A work request failed, or a peer's was refused.
    Failure,
    /// A command was refused.
    Refusal,
    /// A command asked for what the card lacks, as libraries do to find out.
    Unsupported,
    /// A bug that a real card would have let pass, this time.
    Bug,
    /// Objects were never destroyed.
    Leak,
}

/// One thing that went wrong.
#[derive(Clone, Debug)]
pub struct Remark {
    /// What kind of thing.
    pub topic: Topic,
    /// What was asked, and which rule it broke.
    pub text: String,
    /// The queue pair that it befell.
    pub queue_pair: Option<Qpn>,
    /// The key of this device's that is at fault.
    pub key: Option<Mkey>,
}

impl Remark {
    /// One about no queue pair or key.
    pub fn new(topic: Topic, text: String) -> Self {
        Self { topic, text, queue_pair: None, key: None }
    }
}

/// Hears a card's remarks.
pub trait Witness: Send + Sync {
    /// May be called under the card's lock, so that it comes before the completion on which the
    /// program might exit. It must not call the card or the program's allocator.
    fn remark(&self, remark: &Remark);

    /// Whether it wants [`Self::key_changed`].
    fn traces_keys(&self) -> bool;

    /// Called with no lock of the card's held, on the thread that made `key` live or ended it.
    fn key_changed(&self, key: Mkey, is_live: bool);
}
