//! The subnet administrator's description of a path (15.2.5.16).

umlx5_hw::layout! {
    /// The way from one port to another. On Ethernet only the GIDs count.
    PathRecord[64] = "ibv_path_record" {
        remote_gid: [u8; 16] = 64, 128 in "dgid";
        local_gid: [u8; 16] = 192, 128 in "sgid";
        remote_lid: u16 = 320, 16 in "dlid";
        local_lid: u16 = 336, 16 in "slid";
        flow_label: u32 = 356, 20 in "flowlabel_hoplimit";
        /// Packets carry a global route header unless this is zero.
        hop_limit: u8 = 376, 8 in "flowlabel_hoplimit";
        traffic_class: u8 = 384, 8 in "tclass";
        reversible: bool = 392, 1 in "reversible_numpath";
        pkey: u16 = 400, 16;
        service_level: u8 = 428, 4 in "qosclass_sl";
        /// Log2 of the MTU, less 7.
        mtu: u8 = 434, 6;
        rate: u8 = 442, 6;
        /// A packet lives for at most 4.096 µs × 2^this.
        packet_life: u8 = 450, 6 in "packetlifetime";
    }
}

impl PathRecord {
    /// Whether it is on Ethernet, where a port has no LID.
    pub fn is_ethernet(&self) -> bool {
        self.local_lid() == 0
    }

    /// The way back.
    #[must_use]
    pub fn reversed(self) -> Self {
        self.with_remote_gid(self.local_gid())
            .with_local_gid(self.remote_gid())
            .with_remote_lid(self.local_lid())
            .with_local_lid(self.remote_lid())
    }
}
