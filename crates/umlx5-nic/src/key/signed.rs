//! What a UMR and a translation do besides for a signature key.

use umlx5_hw::mkey::{MkeyContext, OCTOWORD};
use umlx5_hw::signature::Bsf;
use umlx5_hw::wqe::{UmrFlags, UmrMask};
use zerocopy::FromBytes;

use super::{Access, Grant, Key, Keys, Umr};
use crate::memory::Pieces;
use crate::signature::{Passage, Signing};
use crate::{KeyFault, SignatureFault};

impl Umr<'_> {
    /// Whether it says anything of signatures.
    #[inline]
    pub(super) fn signs(&self) -> bool {
        self.control.mask().contains(UmrMask::SIGNATURE)
    }

    /// The signatures of `key` after this UMR. Turns the length in `grant` into that on the wire.
    #[inline(never)]
    pub(super) fn signing_after(
        &self,
        key: &Key,
        grant: &mut Grant,
        keys: &Keys,
    ) -> Result<Option<Box<Signing>>, SignatureFault> {
        let Some(mut signing) = key.signing.clone() else {
            let enables = self.context.signature_enabled();
            return if enables { Err(SignatureFault::PlainKey) } else { Ok(None) };
        };
        signing.enabled =
            self.pick(UmrMask::SIGNATURE, MkeyContext::signature_enabled, signing.enabled);
        signing.expected_errors = self.pick(
            UmrMask::SIGNATURE_ERRORS,
            MkeyContext::signature_errors,
            signing.expected_errors,
        );
        signing.memory_length = self.pick(UmrMask::LENGTH, |_| grant.length, signing.memory_length);
        let (flags, octowords) = (self.control.flags(), self.control.bsf_octowords());
        if octowords != 0 && !flags.contains(UmrFlags::OFFSET) {
            let bytes =
                self.rest.get(self.table_bytes()..).filter(|_| flags.contains(UmrFlags::INLINE));
            let bsf = bytes
                .and_then(|bytes| Bsf::ref_from_bytes(bytes.get(..octowords * OCTOWORD)?).ok());
            let bsf =
                bsf.ok_or(SignatureFault::Unsupported("a format that is not 64 inline bytes"))?;
            signing.load(bsf, &keys.psvs, grant.pd)?;
        }
        grant.length = signing.wire_length();
        Ok(Some(signing))
    }
}

impl Keys {
    /// As [`Self::walk_table`], for bytes of the wire.
    #[inline(never)]
    pub(super) fn walk_signed(
        &self,
        (key, signing): (&Key, &Signing),
        wire: std::ops::Range<usize>,
        access: Access,
        pieces: &mut Pieces,
        depth: u8,
    ) -> Result<(), KeyFault> {
        let Some(format) = signing.format() else {
            return self.walk_table(key, wire.start, wire.len(), access, pieces, depth);
        };
        let memory = format.memory_for(&wire);
        let mut passage = Passage::new(key.grant.key, signing, format, memory.start);
        self.walk_table(key, memory.start, memory.len(), access, &mut passage.memory, depth)?;
        if passage.memory.is_signed() {
            return Err(KeyFault::SignedTwice);
        }
        pieces.push_signed(passage, wire).ok_or(KeyFault::SignedTwice)
    }
}
