//! What the processes on one software card share.
//!
//! A [`Fabric`] is a private directory. Each open device is a [`Member`] of it. A member posts the
//! facts that others need on a [`Board`], sends packets to a [`Peer`] through an [`Outbound`] link,
//! and reaches a peer's memory without its help through a [`Door`].
//!
//! There is no daemon and no shared lock, so any member may be stopped or killed at any instruction.
//! Nothing here knows what a queue pair or a key is.

mod attention;
mod board;
mod commons;
mod directory;
mod door;
mod duty;
mod error;
mod lease;
mod life;
mod link;
mod mapping;
mod member;
mod names;
mod question;
mod restartable;
mod segment;
mod settings;
mod stake;
mod task;
mod tracer;

pub use attention::Attention;
pub use board::{Board, Lookout, Notice, Place, Posting, Space};
pub use commons::{Commons, Counts, MAX_DEVICES, Roster, WIRE};
pub use directory::{FABRIC_VAR, Fabric};
pub use door::{Claim, Direction, Door, Refused, Target};
pub use duty::Duty;
pub use error::Error;
pub use life::Life;
pub use link::{Arrival, Header, Inbound, MAX_PAYLOAD, Outbound, Payload, Room, Seizure};
pub use member::{Member, MemberId, Peer};
pub use names::{Names, Note, Occupant};
pub use restartable::{Guard, Interrupted, is_supported as has_restartable_sequences};
pub use segment::{Segment, Spot};
pub use settings::Settings;
pub use stake::Stake;
pub use task::{field_of_stat, is_at_rest, thread_id};
pub use tracer::{TRACER_VAR, tracer_token};
