//! The transports. This describes the connected ones; [`datagram`], [`xrc`] and [`dc`] have the rest.
//!
//! A request travels in one of two ways. As packets on a link, it is carried out by the peer's engine
//! ([`requester`], [`responder`], [`replies`]). A lone write or read is instead copied straight into
//! or out of the peer by the requester ([`direct`]), which is quicker than waking a thread. The direct
//! way is taken only while the queue pair has nothing on the link, which keeps everything in order.
//! A stream of large messages may go half each way ([`split`]). A peer on another host is reached
//! over the [`wire`].

mod datagram;
mod dc;
mod direct;
mod explain;
mod hazards;
mod local;
mod pace;
mod packet;
mod paging;
mod replies;
mod requester;
mod responder;
mod retry;
mod sabotage;
mod scatter;
mod split;
mod trials;
mod wire;
mod wqe;
mod xrc;

pub use datagram::Steering;
pub(crate) use dc::Target;
pub(crate) use direct::{Lookouts, QpNotice};
pub(crate) use hazards::Hazards;
pub(crate) use pace::Pace;
pub(crate) use packet::{halves, join};
pub(crate) use paging::Paging;
pub(crate) use replies::Sent;
pub(crate) use retry::Retry;
pub(crate) use sabotage::Sabotage;
pub(crate) use split::{Landing, MIN_SPLIT};
pub(crate) use trials::Trials;
pub(crate) use wire::{Mirror, Remote, Wire};
pub(crate) use wqe::WqeBuffer;
