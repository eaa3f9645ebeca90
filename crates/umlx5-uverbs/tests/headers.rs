//! Holds every layout and number to Linux's and rdma-core's headers, by having the C compiler check
//! assertions that are generated from our declarations.

use std::fmt::Write as _;
use std::io::Write as _;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::{fs, io};

use umlx5_hw::layout::{Codes, Layout};
use umlx5_hw::{Mkey, caps, command, cq, dc, mkey, qp, signature, srq, user, wqe};
use umlx5_uverbs::abi;

/// A C file of compile-time assertions.
struct Checks(String);

impl Checks {
    fn after(preamble: &str) -> Self {
        Self(format!(
            "#include <stddef.h>\n#include <stdint.h>\n{preamble}\n\
             #define START(type, member) offsetof(struct type, member)\n\
             #define SIZE(type, member) sizeof(((struct type *)0)->member)\n\
             #define END(type, member) (START(type, member) + SIZE(type, member))\n"
        ))
    }

    fn assert(&mut self, condition: String) {
        writeln!(self.0, "_Static_assert({condition}, {condition:?});").unwrap();
    }

    /// In `mlx5_ifc.h` a byte stands for a bit, so a member gives a field's exact place.
    fn bits<T: Layout>(&mut self) {
        let name = T::C_NAME;
        self.assert(format!("sizeof(struct {name}) == {}", 8 * size_of::<T>()));
        // A field with no name is newer than the headers. The stock library checks it.
        for field in T::FIELDS.iter().filter(|field| !field.c_member.is_empty()) {
            let (start, end) = (field.offset, field.offset + field.width);
            self.assert(match field.c_member.split_once("..") {
                Some((first, last)) => {
                    format!("START({name}, {first}) <= {start} && END({name}, {last}) == {end}")
                }
                None => format!(
                    "START({name}, {0}) == {start} && END({name}, {0}) == {end}",
                    field.c_member
                ),
            });
        }
    }

    /// Other structures pack several fields in a member. Stock programs check the bits within it.
    fn bytes<T: Layout>(&mut self) {
        self.assert(format!("sizeof(struct {}) == {}", T::C_NAME, size_of::<T>()));
        for field in T::FIELDS {
            let (name, member) =
                field.c_member.split_once('.').unwrap_or((T::C_NAME, field.c_member));
            let (start, end) = (field.offset, field.offset + field.width);
            self.assert(format!(
                "8 * START({name}, {member}) <= {start} && {end} <= 8 * END({name}, {member})"
            ));
        }
    }

    fn values(&mut self, values: &[(&str, u64)]) {
        for (name, value) in values {
            self.assert(format!("{name} == {value}ull"));
        }
    }

    fn shapes(&mut self, shapes: &[abi::Shape]) {
        for (name, size, members) in shapes {
            self.assert(format!("sizeof(struct {name}) >= {size}"));
            for (member, start, size) in members.iter().filter(|member| !member.0.starts_with('_'))
            {
                let member = member.trim_start_matches("r#");
                self.assert(format!(
                    "START({name}, {member}) == {start} && SIZE({name}, {member}) == {size}"
                ));
            }
        }
    }

    fn complaints(&self) -> io::Result<String> {
        let arguments = ["-fsyntax-only", "-w", "-x", "c", "-"];
        let mut compiler = Command::new("cc")
            .args(arguments)
            .stdin(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()?;
        compiler.stdin.take().unwrap().write_all(self.0.as_bytes())?;
        Ok(String::from_utf8_lossy(&compiler.wait_with_output()?.stderr).into_owned())
    }

    fn compile(self) {
        let complaints = self.complaints().expect("a C compiler");
        assert!(complaints.is_empty(), "{complaints}");
    }
}

fn linux_headers() -> PathBuf {
    let trees = fs::read_dir("/usr/src")
        .unwrap()
        .map(|entry| entry.unwrap().path().join("include/linux/mlx5"));
    trees
        .filter(|tree| tree.join("mlx5_ifc.h").exists())
        .max()
        .expect("Linux's headers; `cargo xtask test` installs them")
}

/// The enumerations of a header that only the kernel's own build could compile whole.
fn enumerations(header: &str) -> String {
    let text = fs::read_to_string(linux_headers().join(header)).unwrap();
    let wanted =
        ["MLX5_CMD_STAT_OK", "MLX5_MKEY_MASK_LEN", "MLX5_UMR_INLINE", "MLX5_QP_OPTPAR_RRE"];
    let wanted = [
        &wanted[..],
        &["MLX5_QP_STATE_RST", "MLX5_QP_ST_RC", "MLX5_NON_ZERO_RQ", "MLX5_EVENT_TYPE_COMP"],
    ]
    .concat();
    let blocks = text.split("\nenum").skip(1).filter_map(|rest| Some(rest.split_once("};")?.0));
    blocks
        .filter(|block| wanted.iter().any(|name| block.contains(name)))
        .map(|block| format!("enum{block}}};\n"))
        .collect()
}

#[test]
fn the_firmware_interface_is_linuxs() {
    let mut checks = Checks::after(&format!(
        "typedef uint8_t u8;\n#define BIT(n) (1ul << (n))\n#define BIT_ULL(n) (1ull << (n))\n#include {:?}\n{}{}",
        linux_headers().join("mlx5_ifc.h"),
        enumerations("device.h"),
        enumerations("qp.h"),
    ));
    checks.bits::<caps::HcaCaps>();
    checks.bits::<caps::PortContext>();
    checks.bits::<caps::PagingCaps>();
    checks.bits::<caps::PagedOperations>();
    checks.bits::<dc::DctContext>();
    checks.bits::<dc::DctBox>();
    checks.bits::<signature::CreatePsvIn>();
    checks.bits::<command::ObjectIn>();
    checks.bits::<command::ObjectOut>();
    checks.bits::<command::QueryPortIn>();
    checks.bits::<command::CreateMkeyIn>();
    checks.bits::<command::ResumeIn>();
    checks.bits::<command::CreateCqIn>();
    checks.bits::<command::QpIn>();
    checks.bits::<command::QueryQpOut>();
    checks.bits::<command::ModifyCqIn>();
    checks.bits::<command::SrqBox>();
    checks.bits::<command::ArmSrqIn>();
    checks.bits::<command::GroupIn>();
    checks.bits::<command::AllocateMemoryIn>();
    checks.bits::<command::AllocateMemoryOut>();
    checks.bits::<command::FreeMemoryIn>();
    checks.bits::<command::PoolBox>();
    checks.bits::<caps::AtomicCaps>();
    checks.bits::<user::CreateUmemIn>();
    checks.bits::<srq::PoolContext>();
    checks.bits::<srq::SrqContext>();
    checks.bits::<cq::CqContext>();
    checks.bits::<mkey::MkeyContext>();
    checks.bits::<qp::AddressPath>();
    checks.bits::<qp::QpContext>();
    // The commands that share one declaration.
    for (mailbox, member) in [
        ("destroy_mkey_in", "mkey_index"),
        ("destroy_cq_in", "cqn"),
        ("dealloc_pd_in", "pd"),
        ("dealloc_uar_in", "uar"),
        ("query_qp_in", "qpn"),
        ("qp_2err_in", "qpn"),
        ("qp_2rst_in", "qpn"),
        ("create_mkey_out", "mkey_index"),
        ("create_cq_out", "cqn"),
        ("alloc_pd_out", "pd"),
        ("alloc_uar_out", "uar"),
        ("alloc_xrcd_out", "xrcd"),
        ("create_srq_out", "srqn"),
        ("create_dct_out", "dctn"),
        ("drain_dct_in", "dctn"),
        ("destroy_psv_in", "psvn"),
        ("destroy_xrc_srq_in", "xrc_srqn"),
    ] {
        let shared = "START(mlx5_ifc_destroy_qp_in_bits, qpn)";
        checks.assert(format!("START(mlx5_ifc_{mailbox}_bits, {member}) == {shared}"));
    }
    for mailbox in ["create_qp", "init2init_qp", "init2rtr_qp", "rtr2rts_qp", "rts2rts_qp"] {
        checks.assert(format!(
            "START(mlx5_ifc_{mailbox}_in_bits, qpc) == START(mlx5_ifc_rst2init_qp_in_bits, qpc)"
        ));
    }
    for member in ["log_rq_stride", "page_offset", "log_page_size", "pd", "lwm"] {
        checks.assert(format!(
            "START(mlx5_ifc_srqc_bits, {member}) == START(mlx5_ifc_xrc_srqc_bits, {member})"
        ));
    }
    let from_linux =
        |(name, _): &&(&str, u64)| !name.ends_with("CHECK_QPN") && !name.ends_with("DRAIN_SIGERR");
    for values in [wqe::UmrFlags::C_VALUES, qp::Optional::C_VALUES] {
        checks.values(&values.iter().filter(from_linux).copied().collect::<Vec<_>>());
    }
    for values in [
        command::Command::C_VALUES,
        command::Status::C_VALUES,
        dc::DctState::C_VALUES,
        mkey::AccessMode::C_VALUES,
        qp::QpState::C_VALUES,
        qp::ReceiveKind::C_VALUES,
        qp::Service::C_VALUES,
        user::EventType::C_VALUES,
        wqe::UmrMask::C_VALUES,
    ] {
        checks.values(values);
    }
    checks.compile();
}

#[test]
fn queue_entries_are_rdma_cores() {
    let mut checks = Checks::after("#include <infiniband/mlx5dv.h>");
    checks.bytes::<cq::Cqe>();
    checks.bytes::<mkey::Klm>();
    checks.bytes::<mkey::RepeatBlock>();
    checks.bytes::<mkey::RepeatEntry>();
    checks.bytes::<srq::NextSegment>();
    checks.bytes::<wqe::AddressVector>();
    checks.bytes::<wqe::Grh>();
    checks.bytes::<wqe::AtomicSegment>();
    checks.bytes::<wqe::ControlSegment>();
    checks.bytes::<wqe::DataSegment>();
    checks.bytes::<wqe::RemoteSegment>();
    checks.bytes::<wqe::UmrSegment>();
    for values in [
        cq::CqeKind::C_VALUES,
        cq::Syndrome::C_VALUES,
        wqe::Opcode::C_VALUES,
        wqe::SendFlags::C_VALUES,
    ] {
        checks.values(values);
    }
    checks.values(&[
        ("MLX5_WQE_UMR_CTRL_FLAG_CHECK_QPN", wqe::UmrFlags::CHECK_QPN.bits().into()),
        ("MLX5_INVALID_LKEY", Mkey::END_OF_LIST.0.into()),
        ("MLX5_SEND_WQE_BB", wqe::BLOCK as u64),
        ("4 * MLX5_RCV_DBR", qp::RECEIVE_RECORD as u64),
        ("4 * MLX5_SND_DBR", qp::SEND_RECORD as u64),
    ]);
    checks.compile();
}

#[test]
fn the_user_interface_is_the_kernels() {
    let headers =
        ["infiniband/verbs.h", "rdma/ib_user_ioctl_cmds.h", "rdma/rdma_user_ioctl_cmds.h"];
    let headers = [
        &headers[..],
        &[
            "rdma/ib_user_mad.h",
            "rdma/mlx5-abi.h",
            "rdma/mlx5_user_ioctl_cmds.h",
            "infiniband/mlx5_user_ioctl_verbs.h",
        ],
    ]
    .concat();
    let mut checks = Checks::after(
        &headers.iter().map(|header| format!("#include <{header}>\n")).collect::<String>(),
    );
    [abi::uverbs::SHAPES, abi::mlx5::SHAPES, abi::library::SHAPES, abi::umad::SHAPES]
        .into_iter()
        .for_each(|shapes| checks.shapes(shapes));
    [abi::uverbs::VALUES, abi::mlx5::VALUES, abi::umad::VALUES]
        .into_iter()
        .for_each(|values| checks.values(values));
    for (name, mask) in umlx5_driver::Mask::all().iter_names() {
        checks.assert(format!("IBV_QP_{name} == {}", mask.bits()));
    }
    checks.values(&[
        ("RDMA_VERBS_IOCTL", umlx5_uverbs::VERBS_IOCTL),
        ("IB_USER_VERBS_CMD_FLAG_EXTENDED", abi::uverbs::EXTENDED.into()),
    ]);
    checks.compile();
}

#[test]
fn connection_management_is_the_kernels_and_librdmacms() {
    let mut checks = Checks::after("#include <rdma/rdma_user_cm.h>");
    checks.shapes(abi::rdma_cm::SHAPES);
    checks.values(abi::rdma_cm::VALUES);
    checks.values(umlx5_wire::ip::PortSpace::C_VALUES);
    checks.compile();

    let mut checks = Checks::after("#include <rdma/rdma_cma.h>\n#include <infiniband/ib.h>");
    checks.shapes(abi::rdma_cma::SHAPES);
    checks.values(abi::rdma_cma::VALUES);
    checks.bytes::<umlx5_wire::PathRecord>();
    checks.compile();
}

#[test]
fn a_wrong_number_is_caught() {
    let mut checks = Checks::after("#include <infiniband/mlx5dv.h>");
    checks.values(&[("MLX5_OPCODE_UMR", 0x26)]);
    assert!(checks.complaints().unwrap().contains("MLX5_OPCODE_UMR"));
}
