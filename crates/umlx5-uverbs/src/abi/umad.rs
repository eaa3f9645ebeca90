//! The interface of `/dev/infiniband/umadN`.

structures! {
    Header = "ib_user_mad_hdr" {
        id: u32, status: u32, _retrying: [u32; 2], length: u32, _queue: [u32; 2], lid: [u8; 2], _path: [u8; 26],
        pkey_index: u16, _reserved: [u8; 6],
    }
    Register = "ib_user_mad_reg_req" { id: u32, method_mask: [u32; 4], qpn: u8, _class: [u8; 7] }
    Register2 = "ib_user_mad_reg_req2" {
        id: u32, qpn: u32, _class: [u32; 2], method_mask: [u32; 4], _vendor: [u32; 2],
    }
}

constants! {
    request: u32 = "IB_USER_MAD_" {
        REGISTER_AGENT = 0xc01c_1b01, UNREGISTER_AGENT = 0x4004_1b02, ENABLE_PKEY = 0x1b03,
        REGISTER_AGENT2 = 0xc028_1b04,
    }
    version: u32 = "IB_USER_MAD_" { ABI_VERSION = 5 }
}
