//! The files through which programs find the device. They lie in the fabric's directory, under `sys`
//! and `dev`, and the hooks lead the real paths there.

use std::fs::Permissions;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::{fs, io};

use umlx5_fabric::Fabric;
use umlx5_hw::caps::Port;
use umlx5_nic::model::Choice;

use crate::counters;
pub use crate::counters::{Counter, is_counter};
pub use crate::device_file::opened;

pub(crate) const IEEE_VENDOR: u32 = 0x02c9;
const PCI_VENDOR: u16 = 0x15b3;
/// A domain that no machine has, so that nothing real is mistaken for a card.
const PCI_BUS: &str = "75f5:00";
pub(crate) const NODE_DESCRIPTION: &str = "umlx5 software ConnectX";
/// Full membership of the default partition.
pub(crate) const PARTITION_KEY: u16 = 0xffff;
/// On InfiniBand any local address reaches a card, and every host has this interface.
const INTERFACE: &str = "lo";
/// The size of a port's table of GIDs, as on ConnectX. All but the first are empty.
pub(crate) const GIDS: u8 = 8;
/// As in sysfs, so that a write is refused and not lost.
pub(crate) const READ_ONLY: u32 = 0o444;
/// The device file is `/dev/zero`: a character device that anyone can open and map.
const DEVICE_FILE: (&str, u32, u32) = ("/dev/zero", 1, 5);

/// Entries of a real directory that the fabric has in their place, at the same path under its own.
pub struct Graft {
    /// The real directory.
    pub parent: &'static str,
    /// How the names of the entries start.
    pub prefix: &'static str,
    /// Whether they show when the directory is listed. Tools that scan the PCI bus need more than is here.
    pub listed: bool,
}

/// All that programs see of the fabric's files.
pub const GRAFTS: [Graft; 6] = [
    Graft { parent: "/sys/class", prefix: "infiniband", listed: true },
    Graft { parent: "/dev", prefix: "infiniband", listed: true },
    Graft { parent: "/sys/class/misc", prefix: "rdma_cm", listed: true },
    Graft { parent: "/sys/devices", prefix: "pci75f5:", listed: false },
    Graft { parent: "/sys/bus/pci/devices", prefix: "75f5:", listed: false },
    Graft { parent: "/sys/bus/pci/drivers", prefix: "mlx5_core", listed: false },
];

/// What programs call a card is this and its number.
pub const DEVICE_PREFIX: &str = "mlx5_";

/// What the port says of its speed. It limits nothing.
pub(crate) struct Rate {
    pub(crate) width: u8,
    pub(crate) speed: u8,
    text: &'static str,
}

pub(crate) const RATE: Rate = Rate { width: 2, speed: 64, text: "200 Gb/sec (4X HDR)" };

pub(crate) fn port_capabilities(port: &Port) -> u32 {
    /// A system image GUID, extended speeds, and a second mask that says which.
    const INFINIBAND: u32 = 1 << 11 | 1 << 14 | 1 << 15;
    /// Connection management, and GIDs that are IP addresses.
    const ETHERNET: u32 = 1 << 16 | 1 << 26;
    if port.is_ethernet() { ETHERNET } else { INFINIBAND }
}

pub(crate) fn device_number() -> u64 {
    rustix::fs::makedev(DEVICE_FILE.1, DEVICE_FILE.2)
}

/// Bytes in groups of two, as GUIDs and GIDs are written.
fn colons(bytes: &[u8]) -> String {
    bytes
        .chunks(2)
        .map(|pair| format!("{:02x}{:02x}", pair[0], pair[1]))
        .collect::<Vec<_>>()
        .join(":")
}

/// Writes the files, unless they are there. Each tree appears whole.
pub fn publish(fabric: &Fabric) -> io::Result<()> {
    let choice = Choice::from_settings(fabric.settings()).map_err(io::Error::other)?;
    plant(fabric, "dev", |root| write_dev(root, &choice))?;
    plant(fabric, "sys", |root| write_sys(root, &choice))
}

fn plant(
    fabric: &Fabric,
    name: &str,
    write: impl FnOnce(&Path) -> io::Result<()>,
) -> io::Result<()> {
    let tree = fabric.path().join(name);
    if tree.exists() {
        return Ok(());
    }
    let draft = tempfile::tempdir_in(fabric.path())?;
    write(draft.path())?;
    fs::rename(draft.path(), &tree).or_else(|error| if tree.exists() { Ok(()) } else { Err(error) })
}

fn write_dev(root: &Path, choice: &Choice) -> io::Result<()> {
    link(&root.join("infiniband/rdma_cm"), DEVICE_FILE.0)?;
    let names =
        (0..choice.devices()).flat_map(|card| [format!("uverbs{card}"), format!("umad{card}")]);
    names.into_iter().try_for_each(|name| link(&root.join("infiniband").join(name), DEVICE_FILE.0))
}

fn write_sys(root: &Path, choice: &Choice) -> io::Result<()> {
    let version = crate::abi::rdma_cm::interface::ABI_VERSION.to_string();
    write(&root.join("class"), [("misc/rdma_cm/abi_version", version)])?;
    let version = crate::abi::umad::version::ABI_VERSION.to_string();
    write(&root.join("class"), [("infiniband_mad/abi_version", version)])?;
    write(&root.join("class"), [("infiniband_verbs/abi_version", "6".to_owned())])?;
    (0..choice.devices()).try_for_each(|card| write_card(root, choice, card))
}

fn write_card(root: &Path, choice: &Choice, card: u8) -> io::Result<()> {
    let interface = choice.interface().map_err(io::Error::other)?;
    let caps = choice.capabilities().on(interface.as_ref());
    let (host, port) = (caps.host, caps.port(card));
    let interface = interface.as_ref().map_or(INTERFACE, |interface| &interface.name);
    let (name, slot) = (format!("{DEVICE_PREFIX}{card}"), format!("{PCI_BUS}:{card:02x}.0"));
    let address = format!("devices/pci{PCI_BUS}/{slot}");
    let pci = root.join(&address);
    write_pci(&pci, &slot, host.pci_device_id())?;
    link(&pci.join("net").join(interface), &format!("/sys/class/net/{interface}"))?;
    link(&root.join("bus/pci/devices").join(&slot), &format!("../../../{address}"))?;
    link(&root.join("bus/pci/drivers/mlx5_core").join(&slot), &format!("../../../../{address}"))?;

    // Makes the directory of the card's device in `class`.
    let enrol = |class: &str, name: &str| {
        let directory = pci.join(class).join(name);
        link(&directory.join("device"), &format!("../../../{slot}"))?;
        link(&directory.join("subsystem"), &format!("../../../../../class/{class}"))?;
        link(
            &root.join("class").join(class).join(name),
            &format!("../../{address}/{class}/{name}"),
        )?;
        io::Result::Ok(directory)
    };
    let character_device =
        [("dev", format!("{}:{}", DEVICE_FILE.1, DEVICE_FILE.2)), ("ibdev", name.clone())];
    let verbs = enrol("infiniband_verbs", &format!("uverbs{card}"))?;
    write(&verbs, character_device.clone())?;
    write(&verbs, [("abi_version", "1".to_owned())])?;
    let management = enrol("infiniband_mad", &format!("umad{card}"))?;
    write(&management, character_device)?;
    write(&management, [("port", "1".to_owned())])?;

    let device = enrol("infiniband", &name)?;
    let firmware =
        format!("{}.{}.{:04}", host.firmware_major(), host.firmware_minor(), host.firmware_patch());
    let node = [
        ("node_type", "1: CA".to_owned()),
        ("node_desc", NODE_DESCRIPTION.to_owned()),
        ("node_guid", colons(&port.node_guid().to_be_bytes())),
        ("sys_image_guid", colons(&port.system_image_guid().to_be_bytes())),
        ("fw_ver", firmware),
        ("hca_type", format!("MT{}", host.pci_device_id())),
        ("hw_rev", "0x0".to_owned()),
        ("board_id", "UMLX5".to_owned()),
        ("uevent", format!("NAME={name}")),
    ];
    write(&device, node)?;
    write_port(&device.join("ports/1"), &port, interface)
}

fn write_pci(directory: &Path, slot: &str, id: u16) -> io::Result<()> {
    let alias = format!("pci:v{PCI_VENDOR:08X}d{id:08X}sv{PCI_VENDOR:08X}sd00000000bc02sc07i00");
    let event = format!(
        "DRIVER=mlx5_core\nPCI_CLASS=20700\nPCI_ID={PCI_VENDOR:04X}:{id:04X}\n\
         PCI_SLOT_NAME={slot}\nMODALIAS={alias}"
    );
    let files = [
        ("vendor", format!("{PCI_VENDOR:#06x}")),
        ("device", format!("{id:#06x}")),
        ("subsystem_vendor", format!("{PCI_VENDOR:#06x}")),
        ("subsystem_device", "0x0000".to_owned()),
        ("class", "0x020700".to_owned()),
        ("revision", "0x00".to_owned()),
        ("modalias", alias),
        ("uevent", event),
        ("numa_node", "-1".to_owned()),
    ];
    write(directory, files)?;
    link(&directory.join("local_cpulist"), "/sys/devices/system/cpu/online")?;
    link(&directory.join("driver"), "../../../bus/pci/drivers/mlx5_core")?;
    link(&directory.join("subsystem"), "../../../bus/pci")
}

fn write_port(directory: &Path, port: &Port, interface: &str) -> io::Result<()> {
    let either = |infiniband: &str, ethernet: &str| {
        if port.is_ethernet() { ethernet } else { infiniband }.to_owned()
    };
    let files = [
        ("state", format!("{}: ACTIVE", port.state())),
        ("phys_state", format!("{}: LinkUp", port.physical_state())),
        ("link_layer", either("InfiniBand", "Ethernet")),
        ("rate", RATE.text.to_owned()),
        ("cap_mask", format!("{:#010x}", port_capabilities(port))),
        ("lid", format!("{:#x}", port.lid())),
        ("lid_mask_count", "0".to_owned()),
        ("sm_lid", format!("{:#x}", port.sm_lid())),
        ("sm_sl", "0".to_owned()),
        ("has_smi", either("1", "0")),
        ("gids/0", colons(&port.gid())),
        ("gid_attrs/types/0", either("IB/RoCE v1", "RoCE v2")),
        ("gid_attrs/ndevs/0", interface.to_owned()),
        ("pkeys/0", format!("{PARTITION_KEY:#x}")),
    ];
    write(directory, files)?;
    for index in 1..GIDS {
        let (gid, kind) = (format!("gids/{index}"), format!("gid_attrs/types/{index}"));
        write(directory, [(&*gid, colons(&[0; 16])), (&*kind, "IB/RoCE v1".to_owned())])?;
    }
    write(&directory.join("counters"), counters::names().map(|name| (name, "0".to_owned())))
}

fn write<'a>(
    directory: &Path,
    files: impl IntoIterator<Item = (&'a str, String)>,
) -> io::Result<()> {
    files.into_iter().try_for_each(|(name, text)| {
        let path = directory.join(name);
        fs::create_dir_all(path.parent().unwrap_or(directory))?;
        fs::write(&path, text + "\n")?;
        fs::set_permissions(path, Permissions::from_mode(READ_ONLY))
    })
}

fn link(path: &Path, target: &str) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    symlink(target, path)
}
