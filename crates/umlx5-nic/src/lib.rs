//! A ConnectX card in software.
//!
//! A [`Card`] is one open device on a fabric, reached through [`umlx5_hw::Hca`] alone. It refuses
//! what silicon refuses, and every refusal is a typed value first ([`Refusal`], [`Fault`]) and a
//! status or syndrome only at the edge.
//!
//! All state lives in one `Engine` behind one lock. Whoever posts or polls runs it; a thread that
//! otherwise sleeps runs it for a program that does neither.

mod breath;
mod card;
mod command;
mod cq;
mod descriptor;
mod engine;
mod fault;
mod inject;
mod inventory;
mod key;
mod memory;
pub mod model;
mod neighbour;
mod qp;
mod remark;
mod roce;
mod seat;
mod segment;
mod signature;
mod srq;
mod thread;
mod transport;
mod watch;

pub use card::{Answerer, Card, OpenError};
pub use command::Refusal;
pub use cq::clock;
pub use descriptor::PrivateFd;
pub use fault::{Fault, Inaccessible, KeyFault, SignatureFault, UmrFault, WqeFault};
pub use inject::{FAULTS, Injection, Plan, PlanError, Syntax};
pub use inventory::{Inventory, LiveKey};
pub use key::MemoryChange;
pub use remark::{Remark, Topic, Witness};
pub use roce::{AddressError, Interface, PCAP_VAR, start_capture};
pub use segment::Segment;
pub use transport::Steering;
