//! The software card: choosing one, and the types of its [causes](crate::Cause).
//!
//! Nothing else in this crate knows which card it runs on.

use std::path::PathBuf;
use std::sync::Arc;

use umlx5_fabric::{FABRIC_VAR, Fabric};
pub(crate) use umlx5_nic::Segment;
use umlx5_nic::model::Choice;
pub use umlx5_nic::{Fault, Inaccessible, KeyFault, UmrFault, WqeFault};
use umlx5_soft::SoftDevice;

use crate::cache::Profile;
use crate::{Device, Error, Result};

/// Which device to open. These are the options of `umlx5 run`.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct DeviceOptions {
    fabric: Option<PathBuf>,
    card: Option<String>,
    capabilities: Vec<(String, u32)>,
    devices: Option<u8>,
    device: u8,
    profile: Option<Profile>,
}

impl DeviceOptions {
    /// Joins the fabric in `directory`, making it if need be. The default is the fabric that
    /// `UMLX5_FABRIC` names, or else this user's own for the chosen card.
    ///
    /// A fabric that exists keeps its card, and asking for another is refused.
    pub fn fabric(self, directory: impl Into<PathBuf>) -> Self {
        Self { fabric: Some(directory.into()), ..self }
    }

    /// Picks a card model, such as `connectx-5`. `umlx5 cards` lists them.
    pub fn card(self, model: impl Into<String>) -> Self {
        Self { card: Some(model.into()), ..self }
    }

    /// Overrides a capability or limit of the model. `umlx5 cards` lists them too.
    pub fn capability(mut self, name: impl Into<String>, value: u32) -> Self {
        self.capabilities.push((name.into(), value));
        self
    }

    /// Gives the fabric this many cards, from 1 to 8.
    pub fn devices(self, count: u8) -> Self {
        Self { devices: Some(count), ..self }
    }

    /// Picks which of the fabric's cards to open: 1 is `mlx5_1`. The default is 0.
    pub fn device(self, number: u8) -> Self {
        Self { device: number, ..self }
    }

    /// Sets how many keys are made ahead. The default is the profile that `UMLX5_CACHE_PROFILE`
    /// names, or else the small one.
    pub fn cache_profile(self, profile: Profile) -> Self {
        Self { profile: Some(profile), ..self }
    }

    /// Opens the device.
    pub fn open(&self) -> Result<Device> {
        let SoftDevice { device, card } = self.start().map_err(Error::Open)?;
        Device::new(device, Sharer(card))
    }

    fn start(&self) -> Result<SoftDevice, Box<dyn std::error::Error + Send + Sync>> {
        let mut choice = self.card.as_deref().map_or(Ok(Choice::default()), Choice::model)?;
        for (name, value) in &self.capabilities {
            choice.set(name, &value.to_string())?;
        }
        self.devices.iter().try_for_each(|count| choice.set_devices(&count.to_string()))?;
        let profile = self.profile.map_or_else(umlx5_soft::profile_from_environment, Ok)?;
        let inherited = std::env::var_os(FABRIC_VAR).filter(|directory| !directory.is_empty());
        let directory = self.fabric.clone().or(inherited.map(PathBuf::from));
        let any_card =
            self.card.is_none() && self.capabilities.is_empty() && self.devices.is_none();
        let fabric = match directory.as_deref().filter(|_| any_card).map(Fabric::join) {
            Some(Ok(existing)) => existing,
            _ => Fabric::open(directory.as_deref(), &choice.settings())?,
        };
        Ok(SoftDevice::open(&fabric, self.device, profile)?)
    }
}

/// The source of memory that peers reach with one plain copy.
#[derive(Clone)]
pub(crate) struct Sharer(Arc<umlx5_nic::Card>);

impl Sharer {
    /// `None` if the fabric has no room, and private memory must serve.
    pub(crate) fn share(&self, length: usize) -> Option<Segment> {
        self.0.share(length).ok()
    }

    /// Starts the connection manager of `driver`, which runs on this card.
    pub(crate) fn connection_manager(
        &self,
        driver: &Arc<umlx5_driver::Device>,
    ) -> Result<umlx5_cm::Manager> {
        Ok(SoftDevice { device: driver.clone(), card: self.0.clone() }.connection_manager()?)
    }
}

#[cfg(test)]
#[allow(unsafe_code)]
mod tests {
    use std::ops::Range;
    use std::sync::OnceLock;
    use std::time::Duration;

    use umlx5_hw::{CommandError, Cqn, Event, EventHandler, Hca, Pdn, PinError, Pinned, Qpn};

    use super::*;
    use crate::{Buffer, DriverError, Op, QueuePairOptions};

    /// A card that reports an internal error as soon as a completion queue is armed.
    struct Doomed(Arc<umlx5_nic::Card>, OnceLock<EventHandler>);

    impl Hca for Doomed {
        unsafe fn execute(&self, input: &[u8], output: &mut [u8]) -> Result<(), CommandError> {
            // SAFETY: passed on to the caller.
            unsafe { self.0.execute(input, output) }
        }

        fn pin(&self, range: Range<usize>, writable: bool, pd: Pdn) -> Result<Pinned, PinError> {
            self.0.pin(range, writable, pd)
        }

        fn unpin(&self, _: Pinned) {}

        fn ring_doorbell(&self, qpn: Qpn) {
            self.0.ring_doorbell(qpn);
        }

        fn arm(&self, _: Cqn, _: bool) {
            self.1.get().unwrap()(Event::InternalError);
        }

        fn progress(&self) -> bool {
            false
        }

        fn on_event(&self, handler: EventHandler) {
            self.1.get_or_init(|| handler);
        }
    }

    #[test]
    fn a_card_that_dies_under_a_waiter_gives_everything_back() {
        let folder = tempfile::tempdir().unwrap();
        let fabric = Fabric::open(Some(folder.path()), &Default::default()).unwrap();
        let card = Arc::new(umlx5_nic::Card::open(&fabric, 0).unwrap());
        let hca = Arc::new(Doomed(card.clone(), OnceLock::new()));
        let driver = umlx5_driver::Device::open(hca, Profile::Empty).unwrap();
        let device = Device::new(driver, Sharer(card)).unwrap();
        let (domain, cq) = (device.domain().unwrap(), device.completion_queue(512).unwrap());
        let [qp, peer] =
            [(); 2].map(|()| domain.queue_pair(&cq, &QueuePairOptions::new()).unwrap());
        qp.connect(peer.address()).unwrap();
        peer.connect(qp.address()).unwrap();
        // The peer has no receive, so this waits for ever.
        qp.post(0, Op::send(b"").unsignalled()).unwrap();
        qp.receive(1, Buffer::from(vec![7])).unwrap();

        for (id, length) in [(0, 0), (1, 1)] {
            let done = cq.wait(Duration::from_secs(60)).unwrap();
            let cause = done.status.unwrap_err().cause.unwrap();
            assert!(matches!(cause.downcast_ref(), Some(DriverError::CardDead)));
            assert_eq!((done.id, done.memory.len()), (id, length));
        }
    }
}
