//! One verbs `ioctl`: its attributes, and the caller's buffers behind them.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::os::fd::{BorrowedFd, RawFd};
use std::path::Path;
use std::{ptr, slice};

use rustix::io::Errno;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::abi::uverbs::{Attribute, Header, attribute};
use crate::errno::{Failure, valid};
use crate::{explain, sysfs, verbs};

/// `RDMA_VERBS_IOCTL`, the one request that carries every command.
pub const VERBS_IOCTL: u64 = rustix::ioctl::opcode::read_write::<Header>(0x1b, 1) as u64;

/// Answers a [`VERBS_IOCTL`] on `fd`, for the device of the fabric in the directory `fabric`.
///
/// # Safety
/// `header` and the buffers that its attributes name must be valid, as must the queue memory and the
/// registered memory that the command names, for as long as the kernel would rely on them.
pub unsafe fn ioctl(fabric: &Path, fd: RawFd, header: *mut c_void) -> Result<(), Errno> {
    let header = ptr::NonNull::new(header.cast::<Header>()).ok_or(Errno::FAULT)?;
    // SAFETY: the caller vouches for the header, which its attributes follow.
    let mut call = unsafe {
        let Header { length, object_id, method_id, num_attrs, .. } = header.read();
        if usize::from(length)
            != size_of::<Header>() + usize::from(num_attrs) * size_of::<Attribute>()
        {
            return Err(Errno::INVAL);
        }
        let attributes = slice::from_raw_parts_mut(header.add(1).cast().as_ptr(), num_attrs.into());
        Call { fd, object: object_id, method: method_id, attributes }
    };
    verbs::dispatch(fabric, &mut call).map_err(|failure| {
        explain::refusal(&call, &failure);
        failure.errno()
    })
}

pub(crate) struct Call<'a> {
    pub(crate) fd: RawFd,
    pub(crate) object: u16,
    pub(crate) method: u16,
    attributes: &'a mut [Attribute],
}

impl Call<'_> {
    /// Whether the descriptor is what the device file opens.
    pub(crate) fn is_on_device(&self) -> Result<bool, Errno> {
        if self.fd < 0 {
            return Err(Errno::BADF);
        }
        // SAFETY: the kernel checks the number, and it is only asked about.
        Ok(rustix::fs::fstat(unsafe { BorrowedFd::borrow_raw(self.fd) })?.st_rdev
            == sysfs::device_number())
    }

    #[inline]
    fn find(&self, id: u16) -> Option<&Attribute> {
        self.attributes.iter().find(|attribute| attribute.attr_id == id)
    }

    /// Refuses a call that insists on an attribute outside `known`.
    pub(crate) fn accept(&self, known: &[u16]) -> Result<(), Failure> {
        let insists = |found: &Attribute| {
            found.flags & attribute::F_MANDATORY != 0 && !known.contains(&found.attr_id)
        };
        if self.attributes.iter().any(insists) { Err(Failure::UnknownMethod) } else { Ok(()) }
    }

    /// Accepts the attributes up to `last`, and the driver's own request and response.
    pub(crate) fn accept_up_to(&self, last: u16) -> Result<(), Failure> {
        self.accept(&(0..=last).chain([attribute::UHW_IN, attribute::UHW_OUT]).collect::<Vec<_>>())
    }

    /// The bytes of an input, which are none if it is absent.
    #[inline]
    pub(crate) fn bytes(&self, id: u16) -> &[u8] {
        let Some(attribute) = self.find(id) else { return &[] };
        attribute.data.as_bytes().get(..attribute.len.into()).unwrap_or_else(|| {
            // SAFETY: the caller of `ioctl` vouches for what does not fit in the attribute.
            unsafe {
                slice::from_raw_parts(
                    ptr::with_exposed_provenance(attribute.data),
                    attribute.len.into(),
                )
            }
        })
    }

    /// The structure at the start of an input.
    #[inline]
    pub(crate) fn input<T: FromBytes>(&self, id: u16) -> Result<T, Failure> {
        T::read_from_prefix(self.bytes(id)).map(|read| read.0).map_err(|_| Failure::Short)
    }

    /// The handle of an object.
    pub(crate) fn handle(&self, id: u16) -> Result<u32, Failure> {
        self.find(id)
            .and_then(|attribute| attribute.data.try_into().ok())
            .ok_or(Failure::Invalid("the handle"))
    }

    /// Returns the handle of a new object.
    pub(crate) fn set_handle(&mut self, id: u16, handle: u32) {
        self.attributes
            .iter_mut()
            .filter(|found| found.attr_id == id)
            .for_each(|found| found.data = handle as usize);
    }

    /// The size of an output buffer.
    #[inline]
    pub(crate) fn room(&self, id: u16) -> usize {
        self.find(id).map_or(0, |attribute| attribute.len.into())
    }

    /// Fails unless an output buffer can take a `T`. Commands ask before they make anything.
    #[inline]
    pub(crate) fn expect_output<T>(&self, id: u16) -> Result<(), Failure> {
        valid(self.find(id).is_some_and(|attribute| attribute.data != 0), "the response buffer")?;
        if self.room(id) >= size_of::<T>() { Ok(()) } else { Err(Failure::Short) }
    }

    /// Fills an output buffer with as much of `value` as it holds, and then with zeros.
    #[inline]
    pub(crate) fn output(&mut self, id: u16, value: &(impl IntoBytes + Immutable + ?Sized)) {
        let Some(found) =
            self.attributes.iter_mut().find(|found| found.attr_id == id && found.data != 0)
        else {
            return;
        };
        let (buffer, room) =
            (ptr::with_exposed_provenance_mut::<u8>(found.data), usize::from(found.len));
        let copied = room.min(size_of_val(value));
        // SAFETY: the caller of `ioctl` vouches for the buffer, and no input is borrowed now.
        unsafe {
            buffer.copy_from_nonoverlapping(value.as_bytes().as_ptr(), copied);
            buffer.add(copied).write_bytes(0, room - copied);
        }
        found.flags |= attribute::F_VALID_OUTPUT;
    }
}
