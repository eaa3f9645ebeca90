//! The functions and structures of libibverbs and libmlx5 that are used.

#![allow(unsafe_code)]

use std::ffi::{c_char, c_int, c_void};
use std::ptr::NonNull;
use std::sync::LazyLock;

use umlx5_hw::wqe::AddressVector;

use crate::Error;

/// One of the libraries' objects.
#[derive(Debug)]
#[repr(transparent)]
pub(crate) struct Raw<T = c_void>(NonNull<T>);

// SAFETY: the libraries let any thread use their objects.
unsafe impl<T> Send for Raw<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Raw<T> {}

impl<T> Clone for Raw<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Raw<T> {}

impl<T> Raw<T> {
    pub(crate) fn address(self) -> usize {
        self.0.as_ptr().expose_provenance()
    }

    /// # Safety
    /// The object must not have been destroyed.
    pub(crate) unsafe fn fields<'a>(self) -> &'a T {
        // SAFETY: passed on to the caller. The libraries do not change the public fields.
        unsafe { self.0.as_ref() }
    }
}

/// Declares the start of C structures. A member that starts with `_` stands for any that are not used.
macro_rules! structures {
    ($($name:ident = $c_name:literal { $($member:ident: $type:ty),* $(,)? })*) => {
        $(
            #[derive(Default)]
            #[repr(C)]
            pub(crate) struct $name { $(pub(crate) $member: $type),* }
        )*

        #[cfg(test)]
        const MEMBERS: &[(&str, &str, usize, usize)] = &[$($(
            ($c_name, stringify!($member), std::mem::offset_of!($name, $member), size_of::<$type>()),
        )*)*];
    };
}

structures! {
    Context = "ibv_context" { _device: usize, _ops: [usize; 32], _cmd_fd: c_int, async_fd: c_int }
    ContextAttributes = "mlx5dv_context_attr" { flags: u32, comp_mask: u64 }
    DeviceAttributes = "ibv_device_attr" {
        fw_ver: [[u8; 32]; 2], node_guid: u64, sys_image_guid: u64, _sizes: [u64; 2], _vendor_id: u32,
        vendor_part_id: u32, _rest: [u64; 16],
    }
    PortAttributes = "ibv_port_attr" {
        state: u32, _max_mtu: u32, active_mtu: u32, gid_tbl_len: u32, _counts: [u16; 9], lid: u16, sm_lid: u16,
        _lanes: [u8; 3], subnet_timeout: u8, _rates: [u8; 3], phys_state: u8, _rest: [u8; 18],
    }
    GidEntry = "ibv_gid_entry" {
        gid: [u8; 16], gid_index: u32, _port_num: u32, gid_type: u32, _ndev_ifindex: u32, _aligned: [u64; 0],
    }
    Route = "ibv_global_route" {
        dgid: [u8; 16], flow_label: u32, sgid_index: u8, hop_limit: u8, traffic_class: u8, _aligned: [u64; 0],
    }
    AhAttributes = "ibv_ah_attr" { grh: Route, _local: [u8; 5], is_global: u8, port_num: u8 }
    Mr = "ibv_mr" { _memory: [usize; 4], _handle: u32, lkey: u32 }
    AsyncEvent = "ibv_async_event" { _element: usize, event_type: u32 }
    Umem = "mlx5dv_devx_umem" { umem_id: u32 }
    Uar = "mlx5dv_devx_uar" { reg_addr: usize, base_addr: usize, page_id: u32 }
    Channel = "mlx5dv_devx_event_channel" { fd: c_int }
    Request = "mlx5dv_obj" { _queues: [usize; 10], ah: [usize; 2], pd: [usize; 2] }
    PdNumber = "mlx5dv_pd" { pdn: u32, comp_mask: u64 }
    AhVector = "mlx5dv_ah" { av: Option<Raw<AddressVector>>, comp_mask: u64 }
}

macro_rules! constants {
    ($($name:ident: $type:ty = $value:literal;)*) => {
        $(pub(crate) const $name: $type = $value;)*

        #[cfg(test)]
        const VALUES: &[(&str, &str)] = &[$((stringify!($name), stringify!($value))),*];
    };
}

constants! {
    IBV_ACCESS_LOCAL_WRITE: u32 = 1;
    IBV_EVENT_DEVICE_FATAL: u32 = 8;
    IBV_GID_TYPE_ROCE_V2: u32 = 2;
    MLX5DV_CONTEXT_FLAGS_DEVX: u32 = 1;
    MLX5DV_OBJ_AH: u64 = 32;
    MLX5DV_OBJ_PD: u64 = 64;
    MLX5DV_UAR_ALLOC_TYPE_BF: u32 = 0;
    MLX5DV_UAR_ALLOC_TYPE_NC: u32 = 1;
    MLX5DV_DEVX_CREATE_EVENT_CHANNEL_FLAGS_OMIT_EV_DATA: u32 = 1;
}

macro_rules! functions {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        pub(crate) struct Library {
            $(pub(crate) $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            _loaded: libloading::Library,
        }

        /// libmlx5 needs libibverbs, so it finds the functions of both.
        fn load() -> Result<Library, libloading::Error> {
            // SAFETY: its constructors only register a driver, and these are the functions' signatures.
            unsafe {
                let loaded = libloading::Library::new("libmlx5.so.1")?;
                Ok(Library { $($name: *loaded.get(stringify!($name).as_bytes())?,)* _loaded: loaded })
            }
        }
    };
}

type Device = Raw<Context>;

functions! {
    ibv_get_device_list(&mut c_int) -> *mut Raw;
    ibv_free_device_list(*mut Raw);
    ibv_get_device_name(Raw) -> *const c_char;
    ibv_close_device(Device) -> c_int;
    ibv_query_device(Device, &mut DeviceAttributes) -> c_int;
    ibv_query_port(Device, u8, &mut PortAttributes) -> c_int;
    _ibv_query_gid_ex(Device, u32, u32, &mut GidEntry, u32, usize) -> c_int;
    ibv_get_async_event(Device, &mut AsyncEvent) -> c_int;
    ibv_ack_async_event(&mut AsyncEvent);
    ibv_alloc_pd(Device) -> Option<Raw>;
    ibv_dealloc_pd(Raw) -> c_int;
    ibv_reg_mr(Raw, usize, usize, u32) -> Option<Raw<Mr>>;
    ibv_dereg_mr(Raw<Mr>) -> c_int;
    ibv_create_ah(Raw, &mut AhAttributes) -> Option<Raw>;
    ibv_destroy_ah(Raw) -> c_int;
    mlx5dv_is_supported(Raw) -> bool;
    mlx5dv_open_device(Raw, &mut ContextAttributes) -> Option<Device>;
    mlx5dv_init_obj(&mut Request, u64) -> c_int;
    mlx5dv_devx_general_cmd(Device, *const u8, usize, *mut u8, usize) -> c_int;
    mlx5dv_devx_obj_create(Device, *const u8, usize, *mut u8, usize) -> Option<Raw>;
    mlx5dv_devx_obj_modify(Raw, *const u8, usize, *mut u8, usize) -> c_int;
    mlx5dv_devx_obj_query(Raw, *const u8, usize, *mut u8, usize) -> c_int;
    mlx5dv_devx_obj_destroy(Raw) -> c_int;
    mlx5dv_devx_umem_reg(Device, usize, usize, u32) -> Option<Raw<Umem>>;
    mlx5dv_devx_umem_dereg(Raw<Umem>) -> c_int;
    mlx5dv_devx_alloc_uar(Device, u32) -> Option<Raw<Uar>>;
    mlx5dv_devx_free_uar(Raw<Uar>);
    mlx5dv_devx_query_eqn(Device, u32, &mut u32) -> c_int;
    mlx5dv_devx_create_event_channel(Device, u32) -> Option<Raw<Channel>>;
    mlx5dv_devx_destroy_event_channel(Raw<Channel>);
    mlx5dv_devx_subscribe_devx_event(Raw<Channel>, Raw, u16, &u16, u64) -> c_int;
    mlx5dv_devx_get_event(Raw<Channel>, &mut u64, usize) -> isize;
}

/// The libraries, which stay loaded for good.
pub(crate) fn get() -> Result<&'static Library, Error> {
    static LIBRARY: LazyLock<Result<Library, libloading::Error>> = LazyLock::new(load);
    // The loader's own words are in the source.
    let reason = |error| std::error::Error::source(error).unwrap_or(error).to_string();
    LIBRARY.as_ref().map_err(|error: &libloading::Error| Error::Library(reason(error)))
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn the_declarations_are_rdma_cores() {
        let members = MEMBERS.iter().filter(|member| !member.1.starts_with('_')).map(
            |(name, member, start, size)| {
                let size = format!("sizeof(((struct {name} *)0)->{member}) == {size}");
                format!("__builtin_offsetof(struct {name}, {member}) == {start} && {size}")
            },
        );
        // The library writes or reads these whole.
        let sizes = [
            ("ibv_device_attr", size_of::<DeviceAttributes>()),
            ("ibv_port_attr", size_of::<PortAttributes>()),
            ("ibv_gid_entry", size_of::<GidEntry>()),
            ("ibv_ah_attr", size_of::<AhAttributes>()),
            ("ibv_async_event", size_of::<AsyncEvent>()),
        ];
        let sizes = sizes.map(|(name, size)| format!("sizeof(struct {name}) <= {size}"));
        let values = VALUES.iter().map(|(name, value)| format!("{name} == {value}"));
        let mut source = String::from("#include <infiniband/mlx5dv.h>\n");
        source.extend(
            members.chain(sizes).chain(values).map(|it| format!("_Static_assert({it}, {it:?});\n")),
        );
        let mut compiler = Command::new("cc");
        compiler.args(["-fsyntax-only", "-x", "c", "-"]).stdin(Stdio::piped());
        let mut compiler = compiler.spawn().unwrap();
        compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
        assert!(compiler.wait().unwrap().success());
    }
}
