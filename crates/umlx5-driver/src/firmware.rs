//! Firmware commands, and the objects that they make.

#![allow(unsafe_code)]

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering};

use umlx5_hw::Hca;
use umlx5_hw::caps::{GENERAL_PAGE, HOST_PAGE, HcaCaps, HostCaps};
use umlx5_hw::command::{Command, ObjectIn, ObjectOut};
use umlx5_hw::layout::Layout;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::Error;
use crate::events::Events;

/// The `op_mod` bit that asks for capabilities as they are now.
const CURRENT: u16 = 1;

/// A card, what it can do, and its events.
pub(crate) struct Firmware {
    pub(crate) hca: Arc<dyn Hca>,
    pub(crate) caps: HcaCaps,
    pub(crate) host: HostCaps,
    pub(crate) events: Arc<Events>,
    commands: AtomicU64,
    /// How often a living card has refused to destroy an object.
    pub(crate) survivals: AtomicU64,
    tags: AtomicU8,
}

/// An answer that carries a `T` after its header.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub(crate) struct Answer<T>(ObjectOut, pub(crate) T);

impl Firmware {
    pub(crate) fn open(hca: Arc<dyn Hca>) -> Result<Arc<Self>, Error> {
        let events = Arc::new(Events::default());
        let receiver = events.clone();
        hca.on_event(Box::new(move |event| receiver.dispatch(event)));
        let (caps, host) = (HcaCaps::new(), HostCaps::new());
        let (commands, survivals) = Default::default();
        let tags = AtomicU8::new(RandomState::new().hash_one(()).to_le_bytes()[0]);
        let mut firmware = Self { hca, caps, host, events, commands, survivals, tags };
        firmware.caps = firmware.capabilities(GENERAL_PAGE)?;
        firmware.host = firmware.capabilities(HOST_PAGE)?;
        Ok(Arc::new(firmware))
    }

    fn capabilities<T: Layout>(&self, page: u16) -> Result<T, Error> {
        let query =
            ObjectIn::new().with_command(Command::QUERY_HCA_CAP).with_op_mod(page | CURRENT);
        self.call(&query).map(|Answer(_, caps)| caps)
    }

    /// Runs a command that names no memory.
    pub(crate) fn call<Out: FromBytes + IntoBytes>(
        &self,
        input: &impl Layout,
    ) -> Result<Out, Error> {
        let mut output = Out::new_zeroed();
        // SAFETY: commands that name memory are longer than their layout, or go through `create`.
        unsafe { self.execute(input.as_bytes(), output.as_mut_bytes()) }.map(|()| output)
    }

    /// # Safety
    /// As for [`Hca::execute`].
    pub(crate) unsafe fn execute(&self, input: &[u8], output: &mut [u8]) -> Result<(), Error> {
        self.check_alive()?;
        self.commands.fetch_add(1, Ordering::Relaxed);
        // SAFETY: passed on to the caller.
        Ok(unsafe { self.hca.execute(input, output) }?)
    }

    /// Makes an object, which `destroy` ends. It holds on to `keep` until then.
    ///
    /// The memory that `input` names must be owned by `keep`, or else vouched for through one of
    /// this crate's unsafe constructors. That is this crate's one rule about memory.
    pub(crate) fn create(
        self: &Arc<Self>,
        input: &[u8],
        destroy: Command,
        keep: Keep,
    ) -> Result<Object, Error> {
        let mut output = ObjectOut::new();
        // SAFETY: by the rule above; `keep` outlives the object on the card, or is leaked.
        unsafe { self.execute(input, output.as_mut_bytes()) }?;
        Ok(Object { firmware: self.clone(), number: output.number(), destroy: Some(destroy), keep })
    }

    /// Hands an object other memory, under the same rule: the caller keeps it alive from then on.
    pub(crate) fn adopt(&self, input: &[u8]) -> Result<(), Error> {
        // SAFETY: by that rule.
        unsafe { self.execute(input, ObjectOut::new().as_mut_bytes()) }
    }

    /// Makes an object that is only a number.
    pub(crate) fn allocate(
        self: &Arc<Self>,
        allocate: Command,
        free: Command,
    ) -> Result<Object, Error> {
        self.create(ObjectIn::new().with_command(allocate).as_bytes(), free, None)
    }

    #[inline]
    pub(crate) fn check_alive(&self) -> Result<(), Error> {
        if self.events.is_card_dead() { Err(Error::CardDead) } else { Ok(()) }
    }

    pub(crate) fn commands(&self) -> u64 {
        self.commands.load(Ordering::Relaxed)
    }

    /// A first tag for a new key, so that one on a reused index differs from the last one there.
    pub(crate) fn fresh_tag(&self) -> u8 {
        self.tags.fetch_add(37, Ordering::Relaxed)
    }
}

/// What an object on the card needs to stay alive.
pub(crate) type Keep = Option<Box<dyn Send + Sync>>;

/// Something that exists on the card.
pub(crate) struct Object {
    pub(crate) firmware: Arc<Firmware>,
    pub(crate) number: u32,
    destroy: Option<Command>,
    keep: Keep,
}

impl Object {
    /// After an error the card may still use the object. A dead card uses nothing.
    pub(crate) fn destroy(&mut self) -> Result<(), Error> {
        let Some(command) = self.destroy else { return Ok(()) };
        let request = ObjectIn::new().with_command(command).with_number(self.number);
        match self.firmware.call::<ObjectOut>(&request) {
            Err(error) if self.firmware.check_alive().is_ok() => {
                self.firmware.survivals.fetch_add(1, Ordering::Relaxed);
                Err(error)
            }
            _ => {
                self.destroy = None;
                Ok(())
            }
        }
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        if self.destroy().is_err() {
            std::mem::forget(self.keep.take());
        }
    }
}
