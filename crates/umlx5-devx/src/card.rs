//! The card as the driver sees it.

#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;
use umlx5_hw::command::{ObjectIn, ObjectOut};
use umlx5_hw::wqe::AddressVector;
use umlx5_hw::{Cause, CommandError, Cqn, EventHandler, Hca, Mkey, Pdn, PinError, Pinned, Qpn};
use zerocopy::{FromBytes, IntoBytes};

use crate::doorbell::Page;
use crate::events::Events;
use crate::library::{self, Mr, Raw};
use crate::objects::{Class, Objects};
use crate::port::Identity;
use crate::session::{Owned, Session};
use crate::{Error, lock};

/// One open ConnectX.
pub struct Card {
    pub(crate) events: Events,
    pub(crate) objects: Arc<Objects>,
    pins: Mutex<FxHashMap<Mkey, Raw<Mr>>>,
    pub(crate) page: Page,
    /// An address handle must be in some domain.
    routing_domain: Owned<std::ffi::c_void>,
    pub(crate) event_queue: u32,
    pub(crate) identity: Identity,
    pub(crate) session: Arc<Session>,
}

impl Card {
    /// Opens the device that rdma-core calls `name`.
    pub fn open(name: &str) -> Result<Self, Error> {
        let session = Session::open(name)?;
        let (objects, mut event_queue) = (Arc::default(), 0);
        // SAFETY: the context is open, and the domain is freed once.
        let routing_domain = unsafe {
            let result =
                (session.library.mlx5dv_devx_query_eqn)(session.context, 0, &mut event_queue);
            Error::check("finding an event queue", result)?;
            session.own("", Some(session.domain()?.1), |it, raw| _ = (it.ibv_dealloc_pd)(raw))?
        };
        Ok(Self {
            identity: session.identify()?,
            page: Page::new(&session)?,
            events: Events::start(&session, &objects)?,
            pins: Mutex::default(),
            objects,
            routing_domain,
            event_queue,
            session,
        })
    }

    pub(crate) fn resolve(&self, to: AddressVector) -> Result<AddressVector, Error> {
        // SAFETY: the domain lives as long as `self`.
        unsafe { self.session.resolve(self.routing_domain.raw, &self.identity.gid, to) }
    }
}

impl Hca for Card {
    unsafe fn execute(&self, input: &[u8], output: &mut [u8]) -> Result<(), CommandError> {
        output.fill(0);
        // SAFETY: passed on to the caller.
        unsafe { self.run(input, output) }.map_err(|error| {
            let head = ObjectIn::read_from_prefix(input).map(|read| read.0).unwrap_or_default();
            let status = error.status();
            let _ = ObjectOut::new().with_status(status).write_to_prefix(output);
            CommandError { command: head.command(), status, cause: Arc::new(error) }
        })
    }

    /// The kernel makes a region that grants nothing to peers. The driver's keys are laid over it.
    fn pin(&self, range: Range<usize>, writable: bool, pd: Pdn) -> Result<Pinned, PinError> {
        let refused = |errno: Option<i32>| PinError::Refused(errno.unwrap_or_default());
        let pd = self.objects.get((Class::Pd, pd.0));
        let pd = pd.map_err(|_| refused(Some(rustix::io::Errno::INVAL.raw_os_error())))?;
        let access = if writable { library::IBV_ACCESS_LOCAL_WRITE } else { 0 };
        // SAFETY: the caller holds the domain, and no request uses the region unless it is told to.
        unsafe {
            let region =
                (self.session.library.ibv_reg_mr)(pd.raw, range.start, range.len(), access);
            let region =
                region.ok_or_else(|| refused(std::io::Error::last_os_error().raw_os_error()))?;
            let key = Mkey(region.fields().lkey);
            lock(&self.pins).insert(key, region);
            Ok(Pinned::Handle(key))
        }
    }

    fn unpin(&self, pinned: Pinned, _: usize) {
        let Pinned::Handle(key) = pinned else { return };
        let Some(region) = lock(&self.pins).remove(&key) else { return };
        // SAFETY: it is live. If this fails, the pages stay pinned until the device is closed.
        unsafe { (self.session.library.ibv_dereg_mr)(region) };
    }

    #[inline]
    fn ring_doorbell(&self, qpn: Qpn) {
        self.objects.with((Class::Qp, qpn.0), |qp| {
            qp.record.iter().for_each(|record| self.page.ring(record, qpn));
        });
    }

    fn arm(&self, cqn: Cqn, solicited_only: bool) {
        self.objects.with((Class::Cq, cqn.0), |cq| {
            cq.record.iter().for_each(|record| self.page.arm(record, cqn, solicited_only));
        });
    }

    /// Silicon needs no thread.
    #[inline]
    fn progress(&self) -> bool {
        false
    }

    fn on_event(&self, handler: EventHandler) {
        self.events.set_handler(handler);
    }

    fn route(&self, to: AddressVector) -> Result<AddressVector, Cause> {
        if self.identity.caps.ethernet() {
            self.resolve(to).map_err(|it| Arc::new(it) as Cause)
        } else {
            Ok(to)
        }
    }
}
