//! The software card: choosing one, and the types of its [causes](crate::Cause).
//!
//! Nothing else in this crate knows which card it runs on. The causes are for tests and diagnosis: they
//! follow the card's checks, and any release may add to them.

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use umlx5_fabric::{Counts, FABRIC_VAR, Fabric};
pub(crate) use umlx5_nic::Segment;
use umlx5_nic::model::Choice;
pub use umlx5_nic::{Fault, Inaccessible, KeyFault, Plan, PlanError, UmrFault, WqeFault};
use umlx5_soft::{Reporting, SoftDevice};

use crate::cache::Profile;
use crate::{Device, Error, Result, Traffic};

/// The [name](DeviceOptions::name) of the software card.
pub const NAME: &str = "software";

/// Which device to open. Apart from the name, these are the options of `umlx5 run`.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct DeviceOptions {
    name: Option<String>,
    fabric: Option<PathBuf>,
    card: Option<String>,
    capabilities: Vec<(String, u32)>,
    devices: Option<u8>,
    roce: Option<IpAddr>,
    capture: Option<PathBuf>,
    device: u8,
    profile: Option<Profile>,
    explains: Option<bool>,
}

impl DeviceOptions {
    /// Picks one of [`Device::names`]. The default is the software card, which alone takes options
    /// other than the cache profile.
    pub fn name(self, name: impl AsRef<str>) -> Self {
        let name = name.as_ref().trim();
        Self { name: (!name.eq_ignore_ascii_case(NAME)).then(|| name.into()), ..self }
    }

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

    /// Makes the link Ethernet, with RoCEv2 on this address of the machine, which opens UDP port 4791
    /// there. RoCEv2 has no authentication: any host that reaches the address can ask to connect.
    pub fn roce(self, address: IpAddr) -> Self {
        Self { roce: Some(address), ..self }
    }

    /// Records the device's packets in `file`, for Wireshark. It starts the file afresh, unless another
    /// device is recording there.
    pub fn pcap(self, file: impl Into<PathBuf>) -> Self {
        Self { capture: Some(file.into()), ..self }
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

    /// Says on standard error why a request failed, besides giving the cause with its completion.
    /// The default is to do so only under `umlx5 run`, or where `UMLX5_EXPLAIN` is 1.
    pub fn explain(self, explains: bool) -> Self {
        Self { explains: Some(explains), ..self }
    }

    /// Opens the device.
    pub fn open(&self) -> Result<Device> {
        let profile = self.profile.map_or_else(umlx5_soft::profile_from_environment, Ok);
        let profile = profile.map_err(|cause| Error::Open(cause.into()))?;
        match &self.name {
            Some(name) if self.takes_any_card() && self.fabric.is_none() && self.device == 0 => {
                Device::open_real(name, profile)
            }
            Some(_) => Err(Error::Invalid("a real card takes none of the software card's options")),
            None => {
                let SoftDevice { device, card } = self.start(profile).map_err(Error::Open)?;
                Device::new(device, Sharer(Some(card)))
            }
        }
    }

    fn takes_any_card(&self) -> bool {
        self.card.is_none()
            && self.capabilities.is_empty()
            && self.devices.is_none()
            && self.roce.is_none()
    }

    fn start(
        &self,
        profile: Profile,
    ) -> Result<SoftDevice, Box<dyn std::error::Error + Send + Sync>> {
        let mut choice = self.card.as_deref().map_or(Ok(Choice::default()), Choice::model)?;
        for (name, value) in &self.capabilities {
            choice.set(name, &value.to_string())?;
        }
        self.devices.iter().try_for_each(|count| choice.set_devices(&count.to_string()))?;
        self.roce.iter().try_for_each(|address| choice.set_roce(&address.to_string()))?;
        choice.interface()?;
        let inherited = std::env::var_os(FABRIC_VAR).filter(|directory| !directory.is_empty());
        let directory = self.fabric.clone().or(inherited.map(PathBuf::from));
        let fabric = match directory.as_deref().filter(|_| self.takes_any_card()).map(Fabric::join)
        {
            Some(Ok(existing)) => existing,
            _ => Fabric::open(directory.as_deref(), &choice.settings())?,
        };
        let soft = SoftDevice::open(&fabric, self.device, profile)?;
        if let Some(file) = &self.capture {
            let started = umlx5_nic::start_capture(file).and_then(|()| soft.card.record_in(file));
            started.map_err(|cause| format!("cannot record in {}: {cause}", file.display()))?;
        }
        let mut reporting = Reporting::from_environment(false);
        reporting.explains = self.explains.unwrap_or(reporting.explains);
        reporting.start(&soft.card);
        Ok(soft)
    }
}

impl Device {
    /// Injects faults into this device, written as for `umlx5 run --fault`.
    pub fn inject(&self, faults: &Plan) -> Result<()> {
        let card = self.sharer.card("injected faults")?;
        umlx5_soft::inject(&self.driver, card, faults);
        Ok(())
    }
}

/// What only the software card has, above all memory that peers reach with one plain copy.
#[derive(Clone)]
pub(crate) struct Sharer(pub(crate) Option<Arc<umlx5_nic::Card>>);

impl Sharer {
    fn card(&self, feature: &'static str) -> Result<&Arc<umlx5_nic::Card>> {
        self.0.as_ref().ok_or(Error::Unsupported(feature))
    }

    /// `None` if the fabric has no room, and private memory must serve.
    pub(crate) fn share(&self, length: usize) -> Option<Segment> {
        let card = self.0.as_ref()?;
        // Finding out by trying would fill it, and links and keys need room there too.
        let space = rustix::fs::statvfs(card.fabric().path()).ok()?;
        let (free, is_unlimited) =
            (space.f_bavail.saturating_mul(space.f_frsize), space.f_blocks == 0);
        (is_unlimited || length as u64 <= free / 2).then(|| card.share(length).ok())?
    }

    pub(crate) fn traffic(&self) -> Result<Traffic> {
        let card = self.card("reading its counters: the kernel has them in sysfs")?;
        let counts = card.fabric().counts(card.member().device());
        let Counts { sent_packets, sent_bytes, received_packets, received_bytes, dropped_packets } =
            counts.map_err(|cause| Error::Counters(cause.into()))?;
        Ok(Traffic { sent_packets, sent_bytes, received_packets, received_bytes, dropped_packets })
    }

    pub(crate) fn clock(&self) -> Result<Duration> {
        self.card("reading its clock").map(|_| Duration::from_nanos(umlx5_nic::clock()))
    }

    /// Starts the connection manager of `driver`, which runs on this card.
    pub(crate) fn connection_manager(
        &self,
        driver: &Arc<umlx5_driver::Device>,
    ) -> Result<umlx5_cm::Manager> {
        let card = self.card("`listen` and `connect`: queue pair 1 is the kernel's")?.clone();
        Ok(SoftDevice { device: driver.clone(), card }.connection_manager()?)
    }
}
