//! An open device of rdma-core, and the calls on it that every part needs.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_int};
use std::ops::Range;
use std::sync::Arc;
use std::{ptr, slice};

use umlx5_hw::Pdn;
use umlx5_hw::command::{ObjectOut, Status};
use umlx5_hw::user::Spot;
use zerocopy::FromBytes;

use crate::Error;
use crate::library::{self, Context, ContextAttributes, Library, PdNumber, Raw, Request, Umem};

/// Hands `work` the name and the object of each mlx5 device.
fn with_devices<T>(work: impl FnOnce(Vec<(String, Raw)>) -> T) -> Result<T, Error> {
    let (library, mut count) = (library::get()?, 0);
    // SAFETY: the list has `count` devices, each with a name, and is freed after its last use.
    unsafe {
        let list = (library.ibv_get_device_list)(&mut count);
        // That is how it says that the kernel has no RDMA at all.
        if list.is_null() {
            return Ok(work(Vec::new()));
        }
        let name = |device| CStr::from_ptr((library.ibv_get_device_name)(device)).to_string_lossy();
        let all = slice::from_raw_parts(list, count.try_into().unwrap_or(0)).iter().copied();
        let ours = all.filter(|&device| (library.mlx5dv_is_supported)(device));
        let result = work(ours.map(|device| (name(device).into_owned(), device)).collect());
        (library.ibv_free_device_list)(list);
        Ok(result)
    }
}

/// The names of the mlx5 devices that rdma-core finds.
pub fn names() -> Result<Vec<String>, Error> {
    with_devices(|devices| devices.into_iter().map(|(name, _)| name).collect())
}

pub(crate) struct Session {
    pub(crate) library: &'static Library,
    pub(crate) context: Raw<Context>,
}

/// One of the library's objects, which is destroyed before its device is closed.
pub(crate) struct Owned<T> {
    pub(crate) raw: Raw<T>,
    destroy: unsafe fn(&Library, Raw<T>),
    pub(crate) session: Arc<Session>,
}

/// The signature of the calls that take a mailbox for a `T`.
type Passage<T, Outcome> = unsafe extern "C" fn(T, *const u8, usize, *mut u8, usize) -> Outcome;

impl Session {
    pub(crate) fn open(name: &str) -> Result<Arc<Self>, Error> {
        let library = library::get()?;
        with_devices(|devices| {
            let Some(&(_, device)) = devices.iter().find(|(known, _)| known == name) else {
                let found = devices.into_iter().map(|(name, _)| name).collect();
                return Err(Error::NoDevice { name: name.into(), found });
            };
            let flags = library::MLX5DV_CONTEXT_FLAGS_DEVX;
            let mut attributes = ContextAttributes { flags, comp_mask: 0 };
            // SAFETY: the device is of a list that is still held.
            let context = unsafe { (library.mlx5dv_open_device)(device, &mut attributes) };
            let context = context.ok_or_else(|| Error::last("opening the device for DEVX"))?;
            Ok(Arc::new(Self { library, context }))
        })?
    }

    /// Takes charge of what `call` has just `made`.
    pub(crate) fn own<T>(
        self: &Arc<Self>,
        call: &'static str,
        made: Option<Raw<T>>,
        destroy: unsafe fn(&Library, Raw<T>),
    ) -> Result<Owned<T>, Error> {
        Ok(Owned { raw: made.ok_or_else(|| Error::last(call))?, destroy, session: self.clone() })
    }

    /// Allocates a domain through verbs, which alone can pin memory in it.
    pub(crate) fn domain(self: &Arc<Self>) -> Result<(Pdn, Raw), Error> {
        let mut number = PdNumber::default();
        // SAFETY: the context is open, and the request names a live domain and room for its number.
        unsafe {
            let pd = (self.library.ibv_alloc_pd)(self.context);
            let pd = pd.ok_or_else(|| Error::last("allocating a protection domain"))?;
            let pair = [pd.address(), ptr::from_mut(&mut number).expose_provenance()];
            let mut request = Request { pd: pair, ..Request::default() };
            let result = (self.library.mlx5dv_init_obj)(&mut request, library::MLX5DV_OBJ_PD);
            Error::check("mlx5dv_init_obj", result).map(|()| (Pdn(number.pdn), pd))
        }
    }

    /// Has the kernel pin the memory of a queue, and says where that starts.
    pub(crate) fn umem(
        self: &Arc<Self>,
        range: Range<usize>,
    ) -> Result<(Owned<Umem>, Spot), Error> {
        let (register, access) =
            (self.library.mlx5dv_devx_umem_reg, library::IBV_ACCESS_LOCAL_WRITE);
        // SAFETY: the kernel checks the range, and pinning alone lets the card touch nothing.
        unsafe {
            let made = register(self.context, range.start, range.len(), access);
            let call = "pinning a queue, which `ulimit -l` limits,";
            let owned = self.own(call, made, |it, raw| _ = (it.mlx5dv_devx_umem_dereg)(raw))?;
            let spot = Spot { umem: owned.raw.fields().umem_id, offset: 0 };
            Ok((owned, spot))
        }
    }

    /// Sends a command that concerns no object.
    pub(crate) fn general(&self, input: &[u8], output: &mut [u8]) -> Result<(), Error> {
        // SAFETY: the context is open, and such commands name no memory.
        unsafe { exchange(self.library.mlx5dv_devx_general_cmd, self.context, input, output) }
    }

    /// # Safety
    /// As for [`umlx5_hw::Hca::execute`].
    pub(crate) unsafe fn create(&self, input: &[u8], output: &mut [u8]) -> Result<Raw, Error> {
        let (create, room) = (self.library.mlx5dv_devx_obj_create, output.len());
        // SAFETY: the buffers have these sizes, and the rest is passed on to the caller.
        let made =
            unsafe { create(self.context, input.as_ptr(), input.len(), output.as_mut_ptr(), room) };
        made.ok_or_else(|| refusal(output, Error::last(COMMAND)))
    }
}

const COMMAND: &str = "the DEVX call";

/// # Safety
/// `object` must be live, and as for [`umlx5_hw::Hca::execute`].
pub(crate) unsafe fn exchange<T>(
    passage: Passage<T, c_int>,
    object: T,
    input: &[u8],
    output: &mut [u8],
) -> Result<(), Error> {
    // SAFETY: the buffers have these sizes, and the rest is passed on to the caller.
    let result =
        unsafe { passage(object, input.as_ptr(), input.len(), output.as_mut_ptr(), output.len()) };
    Error::check(COMMAND, result).map_err(|error| refusal(output, error))
}

/// The firmware's verdict, which Linux hands back since 5.18, or else the kernel's `error`.
fn refusal(output: &[u8], error: Error) -> Error {
    match ObjectOut::read_from_prefix(output) {
        Ok((answer, _)) if answer.status() != Status::OK => {
            Error::Firmware { status: answer.status(), syndrome: answer.syndrome() }
        }
        _ => error,
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: it is live, and nothing uses it after this.
        unsafe { (self.destroy)(self.session.library, self.raw) }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        // SAFETY: it is open. The kernel destroys whatever is left on it.
        unsafe { (self.library.ibv_close_device)(self.context) };
    }
}
