//! What a card says of itself and of its port.

/// The size of every page of capabilities.
pub const PAGE_BYTES: usize = 4096;
/// The `op_mod` of `QUERY_HCA_CAP` for [`HcaCaps`]. Its lowest bit picks current over maximum.
pub const GENERAL_PAGE: u16 = 0;
/// The `op_mod` for [`PagingCaps`].
pub const PAGING_PAGE: u16 = 2 << 1;
/// The `op_mod` for [`AtomicCaps`].
pub const ATOMIC_PAGE: u16 = 3 << 1;
/// The `op_mod` for [`HostCaps`]. No real card has this page.
pub const HOST_PAGE: u16 = 0x7ff << 1;

layout! {
    /// General capabilities, under the names that Linux gives them.
    HcaCaps[256] = "mlx5_ifc_cmd_hca_cap_bits" {
        log_dma_mmo_max_size: u8 = 0x6b, 5 in "";
        log_max_srq_sz: u8 = 0x80, 8;
        log_max_qp_sz: u8 = 0x88, 8;
        log_max_qp: u8 = 0x9b, 5;
        log_max_srq: u8 = 0xab, 5;
        log_max_cq_sz: u8 = 0xc8, 8;
        log_max_cq: u8 = 0xdb, 5;
        log_max_mkey: u8 = 0xea, 6;
        max_indirection: u8 = 0x100, 8;
        /// KSM keys.
        fixed_buffer_size: bool = 0x108, 1;
        umr_extended_translation_offset: bool = 0x118, 1;
        log_max_klm_list_size: u8 = 0x11a, 6;
        log_max_ra_req_dc: u8 = 0x12a, 6;
        log_max_ra_res_dc: u8 = 0x13a, 6;
        sig_crc64_xp10: bool = 0x147, 1 in "";
        sig_crc32c: bool = 0x148, 1 in "";
        log_max_ra_req_qp: u8 = 0x14a, 6;
        log_max_ra_res_qp: u8 = 0x15a, 6;
        local_ca_ack_delay: u8 = 0x1ab, 5;
        /// The ports are Ethernet ones.
        ethernet: bool = 0x1b7, 1 in "port_type..port_type";
        num_ports: u8 = 0x1b8, 8;
        log_max_msg: u8 = 0x1c3, 5;
        sig_block_4048: bool = 0x1f0, 1 in "";
        cqe_version: u8 = 0x1fc, 4;
        umr_modify_entity_size_disabled: bool = 0x207, 1;
        umr_modify_atomic_disabled: bool = 0x208, 1;
        umr_indirect_mkey_disabled: bool = 0x209, 1;
        drain_sigerr: bool = 0x20f, 1;
        sigerr_cqe: bool = 0x212, 1;
        sctr_data_cqe: bool = 0x215, 1;
        /// Signature keys.
        sho: bool = 0x217, 1;
        /// Dynamically connected transport.
        dct: bool = 0x21a, 1;
        roce: bool = 0x21d, 1;
        atomic: bool = 0x21e, 1;
        cq_oi: bool = 0x220, 1;
        cq_resize: bool = 0x221, 1;
        cq_moderation: bool = 0x222, 1;
        /// On-demand paging.
        pg: bool = 0x227, 1;
        block_lb_mc: bool = 0x228, 1;
        xrc: bool = 0x23c, 1;
        ud: bool = 0x23d, 1;
        uc: bool = 0x23e, 1;
        rc: bool = 0x23f, 1;
        log_pg_sz: u8 = 0x258, 8;
        max_wqe_sz_sq: u16 = 0x290, 16;
        max_wqe_sz_rq: u16 = 0x2b0, 16;
        max_wqe_sz_sq_dc: u16 = 0x2d0, 16;
        max_qp_mcg: usize = 0x2e7, 25;
        log_max_mcg: u8 = 0x318, 8;
        log_max_pd: u8 = 0x32b, 5;
        log_max_xrcd: u8 = 0x33b, 5;
        sigerr_domain_and_sig_type: bool = 0x480, 1 in "";
        log_max_rmp: u8 = 0x383, 5;
        log_max_umem: u8 = 0x46b, 5;
        /// The rate of the clock that timestamps completions.
        device_frequency_khz: u32 = 0x4e0, 32;
        /// Queue pairs can copy memory.
        dma_mmo_qp: bool = 0x748, 1 in "";
    }

    /// Which operations of each transport may use on-demand keys.
    PagingCaps[256] = "mlx5_ifc_odp_cap_bits" {
        rc: PagedOperations = 0x80, 32 in "rc_odp_caps";
        uc: PagedOperations = 0xa0, 32 in "uc_odp_caps";
        ud: PagedOperations = 0xc0, 32 in "ud_odp_caps";
        xrc: PagedOperations = 0xe0, 32 in "xrc_odp_caps";
        dc: PagedOperations = 0x100, 32 in "dc_odp_caps";
    }

    /// Those of one transport.
    PagedOperations[4] = "mlx5_ifc_odp_per_transport_service_cap_bits" {
        send: bool = 0x0, 1;
        receive: bool = 0x1, 1;
        write: bool = 0x2, 1;
        read: bool = 0x3, 1;
        atomic: bool = 0x4, 1;
        srq_receive: bool = 0x5, 1;
    }

    /// Which atomic operations there are.
    AtomicCaps[256] = "mlx5_ifc_atomic_caps_bits" {
        /// One if results come in the host's byte order.
        host_order: u8 = 0x40, 2 in "atomic_req_8B_endianness_mode";
        /// Compare and swap is the lowest bit, and fetch and add the next.
        operations: u16 = 0x90, 16 in "atomic_operations";
        /// The sum of their sizes in bytes.
        sizes: u16 = 0xb0, 16 in "atomic_size_qp";
    }

    /// What a kernel would learn from the bus and the memory, not from the firmware.
    HostCaps[32] = "" {
        /// Process memory is always contiguous, so this is all that bounds a key's page size.
        log_max_page_size: u8 = 0, 6;
        /// Fast-registration regions are offered.
        fast_reg: bool = 6, 1;
        /// Fast memory regions (FMRs) are offered.
        fmr: bool = 7, 1;
        /// Completions have timestamps only where `CqContext::timestamps` asks for them.
        timestamps_on_request: bool = 8, 1;
        /// The card serves a user process. So no key names addresses, and none changes its domain.
        unprivileged: bool = 9, 1;
        pci_device_id: u16 = 16, 16;
        firmware_major: u8 = 32, 8;
        firmware_minor: u8 = 40, 8;
        firmware_patch: u16 = 48, 16;
        /// The bytes of device memory.
        device_memory: usize = 64, 32;
        /// On Ethernet, log2 of the largest payload that the network interface takes, less 7.
        roce_mtu: u8 = 96, 8;
        /// On Ethernet, the port's IP address.
        roce_gid: [u8; 16] = 128, 128;
    }

    /// An InfiniBand port.
    PortContext[512] = "mlx5_ifc_hca_vport_context_bits" {
        physical_state: u8 = 0x110, 4 in "port_physical_state";
        state: u8 = 0x11c, 4 in "vport_state";
        system_image_guid: u64 = 0x140, 64;
        port_guid: u64 = 0x180, 64;
        node_guid: u64 = 0x1c0, 64;
        lid: u16 = 0x300, 16;
        subnet_timeout: u8 = 0x31b, 5;
        sm_lid: u16 = 0x320, 16;
    }
}

/// A port of either link layer.
#[derive(Clone, Copy, Debug)]
pub struct Port {
    context: PortContext,
    /// Its GID and its MTU, if it is on Ethernet.
    roce: Option<([u8; 16], u8)>,
}

impl Port {
    /// The `mtu` of 4096 bytes, which is the most.
    pub const MAX_MTU: u8 = 5;

    /// The port with `context` of a card with these capabilities.
    pub fn new(context: PortContext, general: &HcaCaps, host: &HostCaps) -> Self {
        let roce = general.ethernet().then(|| (host.roce_gid(), host.roce_mtu()));
        let context = if roce.is_some() { context.with_lid(0).with_sm_lid(0) } else { context };
        Self { context, roce }
    }

    /// Whether it speaks RoCEv2, and so has no LID.
    #[inline]
    pub fn is_ethernet(&self) -> bool {
        self.roce.is_some()
    }

    /// Its only GID.
    #[inline]
    pub fn gid(&self) -> [u8; 16] {
        self.roce.map_or_else(|| self.context.link_local_gid(), |(gid, _)| gid)
    }

    /// Log2 of its largest payload, less 7.
    #[inline]
    pub fn mtu(&self) -> u8 {
        self.roce.map_or(Self::MAX_MTU, |(_, mtu)| mtu)
    }
}

impl std::ops::Deref for Port {
    type Target = PortContext;

    fn deref(&self) -> &PortContext {
        &self.context
    }
}

impl PortContext {
    /// The GID of an InfiniBand port: the link-local prefix and its GUID.
    pub fn link_local_gid(&self) -> [u8; 16] {
        (0xfe80 << 112 | u128::from(self.port_guid())).to_be_bytes()
    }
}
