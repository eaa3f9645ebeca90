//! What `umlx5 run` and `umlx5 env` share: getting a fabric ready for programs.

use std::env;
use std::ffi::OsString;

use anyhow::{Context, Result};
use umlx5_fabric::{FABRIC_VAR, Fabric, TRACER_VAR};
use umlx5_nic::PCAP_VAR;
use umlx5_soft::{FAULT_VAR, PROFILE_VAR};

use crate::device_options::{DeviceOptions, inherited_fabric};
use crate::reporting::ReportingOptions;
use crate::{environment, fault, library};

pub(crate) type Variables = Vec<(&'static str, OsString)>;

#[derive(clap::Args)]
pub(crate) struct Launch {
    #[command(flatten)]
    device: DeviceOptions,

    /// The key cache's starting limits: small, linux or empty [default: $UMLX5_CACHE_PROFILE, or
    /// else small]
    #[arg(long, value_name = "NAME")]
    cache_profile: Option<String>,

    /// Inject faults into each device that is opened, as `umlx5 fault --help` lists them. May be
    /// repeated [default: $UMLX5_FAULT]
    #[arg(long = "fault", value_name = "SPEC")]
    faults: Vec<String>,

    #[command(flatten)]
    pub(crate) reporting: ReportingOptions,
}

impl Launch {
    /// Sets up what a program will look for, and returns the variables that lead it there.
    /// `own_tracer` is asked unless this runs under an `umlx5 run` on the same fabric.
    pub(crate) fn prepare(
        &self,
        own_tracer: impl FnOnce() -> Result<String>,
    ) -> Result<(Fabric, Variables)> {
        // A wrong name is refused here, and not when the program opens the device.
        match &self.cache_profile {
            Some(name) => umlx5_soft::profile_named(name)?,
            None => umlx5_soft::profile_from_environment().context(PROFILE_VAR)?,
        };
        let faults = if self.faults.is_empty() {
            umlx5_soft::faults_from_environment().context(FAULT_VAR)?;
            env::var_os(FAULT_VAR)
        } else {
            Some(fault::checked(&self.faults)?.into())
        };
        let fabric = self.device.open_fabric()?;
        umlx5_uverbs::sysfs::publish(&fabric).with_context(|| {
            format!("cannot write the device's files in {}", fabric.path().display())
        })?;
        let library = library::install()?;
        let inherited = |name| env::var_os(name).unwrap_or_default();
        // A run on another fabric must gain no access.
        let same_fabric = inherited_fabric().is_some_and(|inherited| inherited == fabric.path());
        let tracer = match inherited(TRACER_VAR) {
            token if same_fabric && !token.is_empty() => token,
            _ => own_tracer()?.into(),
        };
        let mut variables = vec![
            (FABRIC_VAR, fabric.path().into()),
            (TRACER_VAR, tracer),
            ("LD_PRELOAD", environment::ld_preload(&library, &inherited("LD_PRELOAD"))),
            ("ASAN_OPTIONS", environment::asan_options(&inherited("ASAN_OPTIONS"))),
        ];
        let profile = self.cache_profile.clone().map(OsString::from).or(env::var_os(PROFILE_VAR));
        variables.extend(profile.map(|name| (PROFILE_VAR, name)));
        variables.extend(faults.map(|plan| (FAULT_VAR, plan)));
        let capture = self.device.start_capture()?.map(OsString::from).or(env::var_os(PCAP_VAR));
        variables.extend(capture.map(|path| (PCAP_VAR, path)));
        variables.extend(self.reporting.variables()?);
        Ok((fabric, variables))
    }
}
