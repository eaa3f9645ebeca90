//! The files through which programs find the device. They lie in the fabric's directory, under `sys`
//! and `dev`, and the hooks lead the real paths there.

use std::os::unix::fs::symlink;
use std::path::Path;
use std::{fs, io};

use umlx5_fabric::Fabric;
use umlx5_nic::model::{self, Choice};

/// What programs call the device.
pub const DEVICE_NAME: &str = "mlx5_0";
pub(crate) const IEEE_VENDOR: u32 = 0x02c9;
const PCI_VENDOR: u16 = 0x15b3;
/// A domain that no machine has, so that nothing real is mistaken for the card.
const PCI_ADDRESS: &str = "devices/pci75f5:00/75f5:00:00.0";
/// The device file is `/dev/zero`: a character device that anyone can open and map.
const DEVICE_FILE: (&str, u32, u32) = ("/dev/zero", 1, 5);

/// What the port says of its speed. It limits nothing.
pub(crate) struct Rate {
    pub(crate) width: u8,
    pub(crate) speed: u8,
    text: &'static str,
}

pub(crate) const RATE: Rate = Rate { width: 2, speed: 64, text: "200 Gb/sec (4X HDR)" };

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
    plant(fabric, "dev", |root| link(&root.join("infiniband/uverbs0"), DEVICE_FILE.0))?;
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

fn write_sys(root: &Path, choice: &Choice) -> io::Result<()> {
    let (host, port) = (choice.capabilities().host, model::port(0));
    let pci = root.join(PCI_ADDRESS);
    let (device, verbs) =
        (pci.join("infiniband").join(DEVICE_NAME), pci.join("infiniband_verbs/uverbs0"));
    let (id, first_port) = (host.pci_device_id(), device.join("ports/1"));
    let firmware =
        format!("{}.{}.{:04}", host.firmware_major(), host.firmware_minor(), host.firmware_patch());
    let files = [
        (&pci, "vendor", format!("{PCI_VENDOR:#06x}")),
        (&pci, "device", format!("{id:#06x}")),
        (
            &pci,
            "modalias",
            format!("pci:v{PCI_VENDOR:08X}d{id:08X}sv{PCI_VENDOR:08X}sd00000000bc02sc07i00"),
        ),
        (&pci, "numa_node", "-1".to_owned()),
        (&verbs, "abi_version", "1".to_owned()),
        (&verbs, "dev", format!("{}:{}", DEVICE_FILE.1, DEVICE_FILE.2)),
        (&verbs, "ibdev", DEVICE_NAME.to_owned()),
        (&device, "node_type", "1: CA".to_owned()),
        (&device, "node_desc", "umlx5 software ConnectX".to_owned()),
        (&device, "node_guid", colons(&port.node_guid().to_be_bytes())),
        (&device, "sys_image_guid", colons(&port.system_image_guid().to_be_bytes())),
        (&device, "fw_ver", firmware),
        (&device, "hca_type", format!("MT{id}")),
        (&device, "hw_rev", "0x0".to_owned()),
        (&device, "board_id", "UMLX5".to_owned()),
        (&first_port, "state", format!("{}: ACTIVE", port.state())),
        (&first_port, "phys_state", format!("{}: LinkUp", port.physical_state())),
        (&first_port, "link_layer", "InfiniBand".to_owned()),
        (&first_port, "rate", RATE.text.to_owned()),
        (&first_port, "cap_mask", "0x00000000".to_owned()),
        (&first_port, "lid", format!("{:#x}", port.lid())),
        (&first_port, "lid_mask_count", "0".to_owned()),
        (&first_port, "sm_lid", format!("{:#x}", port.sm_lid())),
        (&first_port, "sm_sl", "0".to_owned()),
        (&first_port, "gids/0", colons(&port.gid())),
        (&first_port, "gid_attrs/types/0", "IB/RoCE v1".to_owned()),
        (&first_port, "pkeys/0", "0xffff".to_owned()),
        (&root.join("class/infiniband_verbs"), "abi_version", "6".to_owned()),
    ];
    for (directory, name, text) in files {
        let path = directory.join(name);
        fs::create_dir_all(path.parent().unwrap_or(directory))?;
        fs::write(path, text + "\n")?;
    }
    fs::create_dir_all(root.join("bus/pci/drivers/mlx5_core"))?;
    link(&pci.join("driver"), "../../../bus/pci/drivers/mlx5_core")?;
    let slot = PCI_ADDRESS.rsplit('/').next().unwrap_or_default();
    for (class, name, directory) in
        [("infiniband", DEVICE_NAME, device), ("infiniband_verbs", "uverbs0", verbs)]
    {
        link(&directory.join("device"), &format!("../../../{slot}"))?;
        link(
            &root.join("class").join(class).join(name),
            &format!("../../{PCI_ADDRESS}/{class}/{name}"),
        )?;
    }
    Ok(())
}

fn link(path: &Path, target: &str) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    symlink(target, path)
}
