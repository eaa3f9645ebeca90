//! Who may bind a port, and who gets its requests. The rules are Linux's.
//!
//! There is no lock between managers. Each posts its claim and then looks for rivals, and steps back
//! for a moment if one of those is only a claim too.

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::thread;
use std::time::Duration;

use umlx5_wire::ip::{PortSpace, ServiceId};

use crate::{Address, Endpoint, Error, Holder, Host, Ticket, random};

const FIRST_UNPRIVILEGED: u16 = 1024;
/// Linux's default `ip_local_port_range`.
const EPHEMERAL: RangeInclusive<u16> = 32768..=60999;
/// A claim that outlasts these is that of a stopped process, and counts as held.
const ATTEMPTS: usize = 20;
const LONGEST_STEP_BACK_MICROS: u32 = 2000;

/// How a port may be shared.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sharing {
    /// Others who say the same may bind the same address, until one of them listens.
    pub reuse: bool,
    /// A wildcard stands for addresses of its own family alone.
    pub one_family: bool,
}

/// How far a binding has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Its maker is still looking for rivals.
    Claimed,
    /// It holds the port.
    Bound,
    /// It takes requests.
    Listening,
}

/// A hold on a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Binding {
    /// The set of ports.
    pub space: PortSpace,
    /// The address and the port.
    pub endpoint: Endpoint,
    /// Who else may bind it.
    pub sharing: Sharing,
    /// How far it has come.
    pub stage: Stage,
}

impl Binding {
    /// The service ID of its port.
    pub fn service(&self) -> ServiceId {
        ServiceId::new(self.space, self.endpoint.port)
    }

    fn excludes(&self, other: &Self) -> bool {
        let (ours, theirs) = (self.endpoint.address, other.endpoint.address);
        let reused = self.sharing.reuse && other.sharing.reuse;
        let apart = self.sharing.one_family && other.sharing.one_family && !ours.is_like(theirs);
        !reused && !apart && (ours.is_wildcard() || theirs.is_wildcard() || ours == theirs)
    }

    /// Whether it takes a request to its port, whose IP header names `destination` if it has one.
    pub(crate) fn takes(&self, destination: Option<IpAddr>) -> bool {
        let own = self.endpoint.address;
        let matches = match destination.map(Address::Ip) {
            _ if matches!(own, Address::Gid(_)) => true,
            Some(wanted) if own.is_wildcard() => !self.sharing.one_family || own.is_like(wanted),
            wanted => wanted == Some(own),
        };
        self.stage == Stage::Listening && matches
    }
}

/// Who on the host takes a request for `service`.
pub(crate) fn listener(
    host: &dyn Host,
    service: ServiceId,
    destination: Option<IpAddr>,
) -> Option<Holder> {
    host.holders(service).ok()?.into_iter().find(|holder| holder.binding.takes(destination))
}

fn rival(host: &dyn Host, ticket: Ticket, binding: &Binding) -> Result<Option<Binding>, Error> {
    let holders = host.holders(binding.service())?.into_iter();
    let others = holders.filter(|holder| (holder.seat, holder.ticket) != (host.seat(), ticket));
    Ok(others.map(|holder| holder.binding).find(|other| binding.excludes(other)))
}

/// Makes `claim`, which has been posted, or says who is in its way.
fn contest(host: &dyn Host, ticket: Ticket, claim: &Binding) -> Result<(), (Error, bool)> {
    match rival(host, ticket, claim).map_err(|error| (error, false))? {
        None => Ok(()),
        Some(rival) => {
            let error = Error::InUse { wanted: claim.endpoint, held: rival.endpoint };
            Err((error, rival.stage == Stage::Claimed))
        }
    }
}

/// Repeats `attempt` while it says that its failure may pass.
fn persist<T>(mut attempt: impl FnMut() -> Result<T, (Error, bool)>) -> Result<T, Error> {
    for _ in 1..ATTEMPTS {
        match attempt() {
            Err((_, true)) => {
                thread::sleep(Duration::from_micros((random() % LONGEST_STEP_BACK_MICROS).into()));
            }
            outcome => return outcome.map_err(|(error, _)| error),
        }
    }
    attempt().map_err(|(error, _)| error)
}

fn claim(host: &dyn Host, binding: &Binding) -> Result<Ticket, (Error, bool)> {
    let claim = Binding { stage: Stage::Claimed, ..*binding };
    let ticket = host.post(&claim).map_err(|error| (error, false))?;
    contest(host, ticket, &claim).inspect_err(|_| host.withdraw(ticket))?;
    Ok(ticket)
}

/// Takes the port of `binding`, or fills in a free one if that is zero.
pub(crate) fn bind(host: &dyn Host, binding: &mut Binding) -> Result<Ticket, Error> {
    let Endpoint { address, port } = binding.endpoint;
    if !address.is_wildcard() && !host.owns(address) {
        return Err(Error::NotLocal(address));
    }
    let ticket = match port {
        0 => claim_any(host, binding)?,
        ..FIRST_UNPRIVILEGED if !rustix::process::geteuid().is_root() => {
            return Err(Error::Privileged(port));
        }
        _ => persist(|| claim(host, binding))?,
    };
    host.amend(ticket, binding);
    Ok(ticket)
}

fn claim_any(host: &dyn Host, binding: &mut Binding) -> Result<Ticket, Error> {
    let start = random() as usize % EPHEMERAL.len();
    for port in EPHEMERAL.skip(start).chain(EPHEMERAL.take(start)) {
        binding.endpoint.port = port;
        match claim(host, &Binding { sharing: Sharing::default(), ..*binding }) {
            Err((Error::InUse { .. }, _)) => {}
            outcome => return outcome.map_err(|(error, _)| error),
        }
    }
    Err(Error::Exhausted("port"))
}

/// Makes a binding the only one of its address, as a listener's must be.
pub(crate) fn monopolise(
    host: &dyn Host,
    ticket: Ticket,
    binding: &mut Binding,
) -> Result<(), Error> {
    let sharing = Sharing { reuse: false, ..binding.sharing };
    if sharing != binding.sharing {
        let claim = Binding { sharing, ..*binding };
        host.amend(ticket, &claim);
        contest(host, ticket, &claim)
            .inspect_err(|_| host.amend(ticket, binding))
            .map_err(|e| e.0)?;
    }
    binding.sharing = sharing;
    Ok(())
}
