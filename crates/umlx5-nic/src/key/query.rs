//! A key's context, as it is now.

use umlx5_hw::mkey::MkeyContext;

use super::Keys;

impl Keys {
    pub(crate) fn context(&self, index: u32) -> Option<MkeyContext> {
        let key = self.board.get(index)?;
        let context = MkeyContext::new()
            .with_free(key.free)
            .with_umr_enabled(key.umr_enabled)
            .with_remote_invalidate(key.remote_invalidate)
            .with_access_mode(key.mode)
            .with_page_shift(key.page_shift)
            .with_table_octowords(key.capacity)
            .with_rights(key.grant.rights)
            .with_qpn(key.grant.qpn)
            .with_tag(key.grant.key.tag())
            .with_pd(key.grant.pd)
            .with_start(key.grant.start);
        let (context, length) =
            key.signing.as_ref().map_or((context, key.grant.length), |signing| {
                (context.with_signature_enabled(signing.enabled), signing.memory_length)
            });
        Some(match length {
            usize::MAX => context.with_length64(true),
            length => context.with_length(length),
        })
    }
}
