//! The driver on the software card.
//!
//! The two know nothing of each other. This crate puts them together for whoever opens a device, and
//! lets tools reach the result while it runs ([`control`]).

mod connections;
pub mod control;
mod faults;
mod journal;
mod origins;
pub mod status;

use std::sync::Arc;

use umlx5_driver::Device;
use umlx5_driver::cache::Profile;
use umlx5_fabric::Fabric;
use umlx5_nic::Card;

pub use faults::{FAULT_VAR, faults_from_environment, inject};
pub use journal::{BACKTRACE_VAR, EXPLAIN_VAR, LEAKS_VAR, LOG_VAR, Reporting, TALLY_VAR, Tally};

/// The variable that names the cache profile of the devices that a process opens.
pub const PROFILE_VAR: &str = "UMLX5_CACHE_PROFILE";

/// Why a device cannot be opened.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages are the documentation")]
pub enum OpenError {
    #[error(transparent)]
    Card(#[from] umlx5_nic::OpenError),
    #[error(transparent)]
    Driver(#[from] umlx5_driver::Error),
    #[error("{FAULT_VAR}: {0}")]
    Faults(#[from] umlx5_nic::PlanError),
    #[error("unknown cache profile {0:?}; the profiles are {names}", names = Profile::NAMED.map(|named| named.0).join(", "))]
    Profile(String),
}

/// The profile called `name`.
pub fn profile_named(name: &str) -> Result<Profile, OpenError> {
    let found =
        Profile::NAMED.into_iter().find(|(known, _)| known.eq_ignore_ascii_case(name.trim()));
    found.map(|(_, profile)| profile).ok_or_else(|| OpenError::Profile(name.to_owned()))
}

/// The profile that [`PROFILE_VAR`] names, or the default.
pub fn profile_from_environment() -> Result<Profile, OpenError> {
    let name = std::env::var_os(PROFILE_VAR).filter(|name| !name.is_empty());
    name.map_or(Ok(Profile::default()), |name| profile_named(&name.to_string_lossy()))
}

/// An open software device.
pub struct SoftDevice {
    /// The driver.
    pub device: Arc<Device>,
    /// The card under it.
    pub card: Arc<Card>,
}

impl SoftDevice {
    /// Joins `fabric` on its card `device`, and starts a driver on that.
    pub fn open(fabric: &Fabric, device: u8, profile: Profile) -> Result<Self, OpenError> {
        Self::open_as(fabric, device, profile, false)
    }

    /// Opens one that the program does not see, to serve its connection management.
    pub fn open_for_connections(fabric: &Fabric) -> Result<Self, OpenError> {
        Self::open_as(fabric, 0, Profile::Empty, true)
    }

    fn open_as(
        fabric: &Fabric,
        device: u8,
        profile: Profile,
        serves_connections: bool,
    ) -> Result<Self, OpenError> {
        let faults = faults_from_environment()?;
        let card = Arc::new(Card::open(fabric, device)?);
        let device = Device::open(card.clone(), profile)?;
        inject(&device, &card, &faults::applicable(faults, serves_connections));
        let asked = (Arc::downgrade(&device), Arc::downgrade(&card));
        card.on_question(Box::new(move |question| {
            let open = asked.0.upgrade().zip(asked.1.upgrade());
            control::answer(
                question,
                open.map(|(device, card)| Self { device, card }),
                serves_connections,
            )
        }));
        Ok(Self { device, card })
    }
}
