//! What the child of a `fork` can do on its parent's open device.
//!
//! The parent's objects are out of its reach. But queries and device memory rest on none of them, so
//! an opening of the same card that is the child's own gives the same answers.

use std::os::fd::RawFd;
use std::path::Path;
use std::sync::Arc;

use rustix::io::Errno;

use super::device;
use crate::abi::uverbs::{AsyncEvent, EXTENDED, attribute, command, method, object};
use crate::call::Call;
use crate::context::Context;
use crate::device_file;
use crate::event_file::EventFile;
use crate::process::{self, Open};

pub(super) fn can_answer(call: &Call<'_>, tunnelled: Option<u32>) -> bool {
    match tunnelled {
        // The library tries a query with no room for the answer, before it has opened anything.
        Some(_) if call.room(attribute::CORE_OUT) == 0 => false,
        Some(number) => matches!(number & !EXTENDED, command::QUERY_DEVICE | command::QUERY_PORT),
        None => {
            matches!((call.object, call.method), (object::DM, method::DM_ALLOC | method::DM_FREE))
        }
    }
}

/// The child's own opening for `fd`, which is made unless it was `found`.
#[cold]
pub(super) fn context(
    fabric: &Path,
    fd: RawFd,
    found: Option<Open>,
) -> Result<Arc<Context>, Errno> {
    if let Some(Open::Inherited(context)) = found {
        return Ok(context);
    }
    let soft = device::open(fabric, device_file::card_of(fd)?).map_err(|_| Errno::NODEV)?;
    let (alarms, _nobody_listens) = EventFile::new(size_of::<AsyncEvent>())?;
    let context = Arc::new(Context::new(soft, alarms));
    process::install(fd, Open::Inherited(context.clone())).map(|()| context)
}
