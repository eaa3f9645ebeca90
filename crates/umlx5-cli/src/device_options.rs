//! The options that choose a device, shared by every subcommand that uses one.

use std::env;
use std::path::PathBuf;

use anyhow::{Context, Result};
use umlx5_fabric::{FABRIC_VAR, Fabric, Settings};
use umlx5_nic::model::Choice;

use crate::failure::one_line;

#[derive(clap::Args)]
pub(crate) struct DeviceOptions {
    /// Join the fabric kept in DIR, creating it if need be. Programs on one fabric reach each other
    /// [default: $UMLX5_FABRIC, or else this user's own fabric for the card]
    #[arg(long, value_name = "DIR")]
    fabric: Option<PathBuf>,

    /// The card model, as `umlx5 cards` lists them [default: that of $UMLX5_FABRIC, or else
    /// connectx-7]
    #[arg(long, value_name = "NAME")]
    card: Option<String>,

    /// Override a capability or limit of the card. May be repeated
    #[arg(long = "cap", value_name = "NAME=VALUE")]
    capabilities: Vec<String>,

    /// How many cards there are, from 1 to 8, named mlx5_0 and on [default: as many as
    /// $UMLX5_FABRIC has, or else 1]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    devices: Option<String>,

    /// Make the link Ethernet, with RoCEv2 on this IP address of the machine. That opens UDP port
    /// 4791 there, with no authentication
    #[arg(long, value_name = "ADDR")]
    roce: Option<String>,

    /// Record the card's packets in FILE, for Wireshark
    #[arg(long, value_name = "FILE")]
    pcap: Option<PathBuf>,
}

impl DeviceOptions {
    pub(crate) fn open_fabric(&self) -> Result<Fabric> {
        let directory = self.fabric.clone().or_else(inherited_fabric);
        let settings = self.settings()?;
        let interface = Choice::from_settings(&settings)?.interface()?;
        let fabric = Fabric::open(directory.as_deref(), &settings).map_err(one_line)?;
        // A member binds the port only after it has joined, and keeps it until it has gone.
        let is_empty = || fabric.peers().is_ok_and(|peers| peers.is_empty());
        if let Some(Err(taken)) = interface.filter(|_| is_empty()).map(|it| it.check_free())
            && is_empty()
        {
            return Err(one_line(taken));
        }
        Ok(fabric)
    }

    /// Starts the capture that was asked for, and returns its absolute path.
    pub(crate) fn start_capture(&self) -> Result<Option<PathBuf>> {
        let start = |path: &PathBuf| {
            let started = umlx5_nic::start_capture(path).and_then(|()| path.canonicalize());
            started.with_context(|| format!("cannot record in {}", path.display()))
        };
        self.pcap.as_ref().map(start).transpose()
    }

    /// The first card of that fabric, through the Rust API.
    pub(crate) fn open_device(&self) -> Result<umlx5::Device> {
        let options = umlx5::Device::options().fabric(self.open_fabric()?.path());
        self.pcap.iter().fold(options, umlx5::DeviceOptions::pcap).open().map_err(one_line)
    }

    fn settings(&self) -> Result<Settings> {
        if self.fabric.is_none()
            && self.card.is_none()
            && self.capabilities.is_empty()
            && self.devices.is_none()
            && self.roce.is_none()
            && let Some(Ok(inherited)) = inherited_fabric().as_deref().map(Fabric::join)
        {
            return Ok(inherited.settings().clone());
        }
        let mut choice = self.card.as_deref().map_or(Ok(Choice::default()), Choice::model)?;
        for text in &self.capabilities {
            let (name, value) = text.split_once('=').with_context(|| {
                format!("--cap takes NAME=VALUE, not {text:?}; `umlx5 cards` lists the names")
            })?;
            choice.set(name, value)?;
        }
        self.devices.iter().try_for_each(|count| choice.set_devices(count))?;
        self.roce.iter().try_for_each(|address| choice.set_roce(address))?;
        Ok(choice.settings())
    }
}

/// The fabric of the `umlx5 run` that this one runs under.
pub(crate) fn inherited_fabric() -> Option<PathBuf> {
    env::var_os(FABRIC_VAR).filter(|directory| !directory.is_empty()).map(PathBuf::from)
}
