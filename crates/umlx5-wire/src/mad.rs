//! Management datagrams, or MADs (13.4).

/// The size of every MAD.
pub const SIZE: usize = 256;
/// What follows the header.
pub const DATA_SIZE: usize = SIZE - size_of::<Header>();
/// The queue key of queue pair 1, which takes them on every port.
pub const GENERAL_QKEY: u32 = 0x8001_0000;
/// The only format of the header.
pub const BASE_VERSION: u8 = 1;
/// The method of a message that is neither a query nor a response.
pub const SEND: u8 = 3;

umlx5_hw::layout! {
    /// The start of every MAD.
    Header[24] = "ib_mad_hdr" {
        base_version: u8 = 0, 8;
        class: u8 = 8, 8 in "mgmt_class";
        class_version: u8 = 16, 8;
        method: u8 = 24, 8;
        status: u16 = 32, 16;
        transaction: u64 = 64, 64 in "tid";
        attribute: u16 = 128, 16 in "attr_id";
        modifier: u32 = 160, 32 in "attr_mod";
    }
}
