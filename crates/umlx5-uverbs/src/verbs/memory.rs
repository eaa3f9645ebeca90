//! Regions and windows.

#![allow(unsafe_code)]

use umlx5_driver::{IndirectKey, Region, Registration};
use umlx5_hw::Mkey;
use umlx5_hw::mkey::Rights;
use zerocopy::FromBytes;

use super::Outcome;
use crate::abi::uverbs::attribute::{self, CORE_IN, CORE_OUT};
use crate::abi::uverbs::{self, access, advice, reregister, window};
use crate::call::Call;
use crate::context::{Context, Objects, word};
use crate::errno::{Failure, valid};

const RIGHTS: [(u32, Rights); 4] = [
    (access::LOCAL_WRITE, Rights::LOCAL_WRITE),
    (access::REMOTE_WRITE, Rights::REMOTE_WRITE),
    (access::REMOTE_READ, Rights::REMOTE_READ),
    (access::REMOTE_ATOMIC, Rights::ATOMIC),
];

#[inline]
pub(super) fn rights_of(flags: u32) -> Rights {
    RIGHTS.into_iter().filter(|(flag, _)| flags & flag != 0).map(|(_, right)| right).collect()
}

pub(crate) fn flags_of(rights: Rights) -> u32 {
    RIGHTS.into_iter().filter(|(_, right)| rights.contains(*right)).map(|(flag, _)| flag).sum()
}

/// An mlx5 key has no bit for the other flags: any region can have windows, the I/O address comes with
/// the command, and the rest are hints.
#[inline]
fn with_access(registration: Registration, flags: u32) -> Result<Registration, Failure> {
    let hints = access::MW_BIND | access::ZERO_BASED | access::HUGETLB | access::OPTIONAL_RANGE;
    valid(
        flags & !(flags_of(Rights::all()) | access::ON_DEMAND | hints) == 0,
        "the set of access flags",
    )?;
    Ok(Registration {
        rights: rights_of(flags),
        on_demand: flags & access::ON_DEMAND != 0,
        ..registration
    })
}

impl Objects {
    #[inline]
    fn index_paged(&mut self, handle: usize) {
        if self.regions[handle].registration().on_demand {
            self.paged.insert(self.regions[handle].key(), handle);
        }
    }
}

#[inline]
pub(super) fn register(context: &Context, call: &mut Call<'_>) -> Outcome {
    let uverbs::RegisterRegion { start, length, hca_va, pd_handle, access_flags, .. } =
        call.input(CORE_IN)?;
    call.expect_output::<uverbs::RegisterRegionResponse>(CORE_OUT)?;
    let range = Registration {
        address: start,
        length,
        iova: hca_va,
        rights: Rights::empty(),
        on_demand: false,
    };
    let registration = with_access(range, access_flags)?;
    let pd = context.objects().pd(pd_handle)?;
    // SAFETY: the program asks for this, and its card hears of every unmap.
    let region = unsafe { Region::register(&pd, registration) }?;
    let key = region.key().0;
    let mut objects = context.objects();
    let handle = objects.regions.insert(region);
    objects.index_paged(handle);
    call.output(
        CORE_OUT,
        &uverbs::RegisterRegionResponse { mr_handle: word(handle), lkey: key, rkey: key },
    );
    Ok(())
}

#[inline]
pub(super) fn deregister(context: &Context, call: &mut Call<'_>) -> Outcome {
    let handle: u32 = call.input(CORE_IN)?;
    let mut objects = context.objects();
    let region =
        objects.regions.try_remove(handle as usize).ok_or(Failure::Handle("region", handle))?;
    if region.registration().on_demand {
        objects.paged.remove(&region.key());
    }
    drop(objects);
    Ok(region.deregister()?)
}

pub(super) fn reregister(context: &Context, call: &mut Call<'_>) -> Outcome {
    let request: uverbs::ReregisterRegion = call.input(CORE_IN)?;
    call.expect_output::<uverbs::ReregisterRegionResponse>(CORE_OUT)?;
    let known = reregister::TRANSLATION | reregister::PD | reregister::ACCESS;
    valid(request.flags != 0 && request.flags & !known == 0, "the set of changes")?;
    let (changes, handle) = (|flag| request.flags & flag != 0, request.mr_handle as usize);

    let mut objects = context.objects();
    let region = objects.regions.get(handle).ok_or(Failure::Handle("region", request.mr_handle))?;
    let pd =
        if changes(reregister::PD) { objects.pd(request.pd_handle)? } else { region.pd().clone() };
    let (mut registration, old_key) = (*region.registration(), region.key());
    if changes(reregister::TRANSLATION) {
        registration = Registration {
            address: request.start,
            length: request.length,
            iova: request.hca_va,
            ..registration
        };
    }
    if changes(reregister::ACCESS) {
        registration = with_access(registration, request.access_flags)?;
    }
    let region = &mut objects.regions[handle];
    let same_memory = !changes(reregister::TRANSLATION)
        && registration.on_demand == region.registration().on_demand;
    // SAFETY: as for a registration.
    let outcome = unsafe {
        match same_memory {
            true => region.regrant(&pd, registration.rights),
            false => region.reregister(&pd, registration),
        }
    };
    objects.paged.remove(&old_key);
    objects.index_paged(handle);
    let key = outcome.map(|()| objects.regions[handle].key().0)?;
    call.output(CORE_OUT, &uverbs::ReregisterRegionResponse { lkey: key, rkey: key });
    Ok(())
}

/// Prefetches at once. Without the flag that asks to wait, it is best effort, as in Linux.
pub(super) fn advise(context: &Context, call: &mut Call<'_>) -> Outcome {
    use attribute::*;
    call.accept(&[ADVISE_MR_PD_HANDLE, ADVISE_MR_ADVICE, ADVISE_MR_FLAGS, ADVISE_MR_SGE_LIST])?;
    let (kind, flags) =
        (call.input::<u64>(ADVISE_MR_ADVICE)?, u64::from(call.input::<u32>(ADVISE_MR_FLAGS)?));
    crate::errno::unless(kind > advice::ADVICE_PREFETCH_NO_FAULT, "this advice")?;
    valid(flags & !advice::FLAG_FLUSH == 0, "the set of flags")?;
    let list = call.bytes(ADVISE_MR_SGE_LIST).chunks(size_of::<uverbs::Sge>());
    valid(list.len() != 0, "an empty list")?;

    let objects = context.objects();
    let pd = objects.pd(call.handle(ADVISE_MR_PD_HANDLE)?)?;
    for bytes in list {
        let piece = uverbs::Sge::read_from_bytes(bytes)
            .map_err(|_| Failure::Invalid("the size of the list"))?;
        let key = Mkey(piece.lkey);
        let pinned =
            || objects.regions.iter().map(|(_, region)| region).find(|region| region.key() == key);
        let region =
            objects.paged.get(&key).map(|&handle| &objects.regions[handle]).or_else(pinned);
        let region = region.ok_or(Failure::UnknownKey)?;
        if region.pd().number() != pd.number() {
            return Err(Failure::ForeignKey);
        }
        match region.prefetch(
            piece.addr,
            piece.length as usize,
            kind == advice::ADVICE_PREFETCH_WRITE,
        ) {
            Err(umlx5_driver::Error::Pin(_) | umlx5_driver::Error::Outside { .. })
                if flags == 0 => {}
            outcome => outcome?,
        }
    }
    Ok(())
}

pub(super) fn allocate_window(context: &Context, call: &mut Call<'_>) -> Outcome {
    let request: uverbs::AllocateWindow = call.input(CORE_IN)?;
    call.expect_output::<uverbs::AllocateWindowResponse>(CORE_OUT)?;
    valid(matches!(request.mw_type, window::TYPE_1 | window::TYPE_2), "the type of window")?;
    let pd = context.objects().pd(request.pd_handle)?;
    let key = IndirectKey::new(&pd, 1, request.mw_type == window::TYPE_2, None)?;
    let rkey = key.key().0;
    let mw_handle = word(context.objects().indirect_keys.insert(key));
    call.output(CORE_OUT, &uverbs::AllocateWindowResponse { mw_handle, rkey });
    Ok(())
}

pub(super) fn destroy_indirect_key(context: &Context, handle: u32) -> Outcome {
    let key = context.objects().indirect_keys.try_remove(handle as usize);
    Ok(key.ok_or(Failure::Handle("window", handle))?.destroy()?)
}
