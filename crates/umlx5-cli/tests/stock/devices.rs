//! The cards as stock tools find them, one or several, and `umlx5 env`.

use std::process::Command;

use anyhow::{Result, ensure};
use xtask::job;

use crate::run::assert_refused;
use crate::sandbox::Sandbox;

/// A shell script on the sandbox's fabric, which has two cards.
fn on_two_cards(sandbox: &Sandbox, script: &str) -> Command {
    let mut command = sandbox.umlx5("run --fabric fabric --devices 2 -- sh -ec");
    command.args([&format!(r#"PATH=$PATH:/usr/sbin; {script} "$@""#), "sh"]);
    command
}

/// Checks that what `script` prints has each of `facts`, with runs of spaces and dots as one space.
fn shows(sandbox: &Sandbox, script: &str, facts: &[&str]) -> Result<()> {
    let outcome = job::run(&mut on_two_cards(sandbox, script))?;
    let words = outcome.stdout.split(|c: char| c.is_whitespace() || c == '.');
    let text = words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ") + " ";
    for fact in facts {
        ensure!(
            text.contains(&format!("{fact} ")) || text.contains(&format!("{fact};")),
            "no '{fact}' from {outcome}"
        );
    }
    ensure!(outcome.stderr.is_empty(), "{outcome}");
    Ok(())
}

#[test]
fn stock_tools_describe_each_card() -> Result<()> {
    let sandbox = &Sandbox::new()?;
    shows(sandbox, "ibv_devices", &["mlx5_0 02756d6c78350000", "mlx5_1 02756d6c78350100"])?;
    shows(sandbox, "ibv_devinfo -d mlx5_1", &["node_guid: 0275:6d6c:7835:0100", "port_lid: 2"])?;
    shows(sandbox, "ibstat -l", &["mlx5_0", "mlx5_1"])?;
    let port = "State: Active Physical state: LinkUp Rate: 200 Base lid: 2";
    shows(sandbox, "ibstat mlx5_1", &["CA type: MT4129", port, "Port GUID: 0x02756d6c78350101"])?;
    shows(sandbox, "ibstatus", &["'mlx5_1' port 1 status:", "base lid: 0x2", "(4X HDR)"])
}

#[test]
fn each_card_answers_management_queries() -> Result<()> {
    let sandbox = &Sandbox::new()?;
    let node = [
        "NodeType: Channel Adapter NumPorts: 1 SystemGuid: 0x02756d6c78350100",
        "Guid: 0x02756d6c78350100 PortGuid: 0x02756d6c78350101 PartCap: 1 DevId: 0x1021",
        "LocalPort: 1 VendorId: 0x0002c9",
    ];
    shows(sandbox, "smpquery nodeinfo 2", &node)?;
    shows(sandbox, "smpquery -C mlx5_1 -D nodeinfo 0", &node)?;
    shows(sandbox, "smpquery nodedesc 1", &["Description: umlx5 software ConnectX"])?;
    let port = [
        "GidPrefix: 0xfe80000000000000 Lid: 2 SMLid: 1",
        "LinkWidthActive: 4X",
        "LinkState: Active PhysLinkState: LinkUp LinkDownDefState: Polling",
        "NeighborMTU: 4096 SMSL: 0 VLCap: VL0",
        "MtuCap: 4096",
        "OperVLs: VL0",
        "GuidCap: 8",
        "SubnetTimeout: 18",
        "IsLinkSpeedHDRSupported LinkSpeedExtActive: 53 125 Gbps",
    ];
    shows(sandbox, "smpquery portinfo 2", &port)?;
    shows(sandbox, "smpquery pkeys 1", &["0: 0xffff 0x0000", "1 pkeys capacity"])?;
    shows(sandbox, "smpquery guidinfo 2", &["0: 0x02756d6c78350101 0x0000000000000000"])?;
    shows(sandbox, "ibaddr -C mlx5_1", &["GID fe80::275:6d6c:7835:101 LID start 0x2"])
}

#[test]
fn other_management_is_refused() -> Result<()> {
    let sandbox = &Sandbox::new()?;
    for (query, reason) in [
        ("smpquery -e switchinfo 1", "error status 0xc"),
        ("smpquery -e portinfo 1 2", "error status 0x1c"),
        ("smpquery -e nodeinfo 3", "timeout"),
        ("smpquery -e -D nodeinfo 0,1", "timeout"),
        ("perfquery -e -R", "error status 0xc"),
        ("sminfo -e", "error status 0xc"),
        ("ibping -S", "can't serve class"),
    ] {
        shows(sandbox, &format!("! 2>&1 {query}"), &[reason])?;
    }
    Ok(())
}

#[test]
fn shell_tools_find_the_files() -> Result<()> {
    let sandbox = &Sandbox::new()?;
    let card = "/sys/class/infiniband/mlx5_1";
    shows(sandbox, "ls -ld $(find /sys/class -maxdepth 2 -name mlx5_1)", &[card])?;
    shows(sandbox, "cd /sys/class; grep -H '' inf*/*/ports/1/lid", &["mlx5_1/ports/1/lid:0x2"])?;
    shows(
        sandbox,
        &format!("readlink -e {card}/device/driver"),
        &["/sys/bus/pci/drivers/mlx5_core"],
    )?;
    shows(sandbox, &format!("ip address show $(ls {card}/device/net)"), &["inet 127 0 0 1/8"])
}

#[test]
fn traffic_crosses_from_one_card_to_another() -> Result<()> {
    let sandbox = &Sandbox::new()?;
    let side = |card| on_two_cards(sandbox, &format!("ib_write_bw -F -n 50 -s 4096 -d {card}"));
    job::run_pair(side("mlx5_0"), side("mlx5_1"))?;
    // 50 times 4096 bytes, in words.
    let counts = [
        "mlx5_0/ports/1/counters/port_rcv_data:51200",
        "mlx5_0/ports/1/counters/port_xmit_data:0",
        "mlx5_1/ports/1/counters/port_rcv_data:0",
        "mlx5_1/ports/1/counters/port_xmit_data:51200",
    ];
    shows(sandbox, "grep -r '' /sys/class/infiniband/*/ports/1/counters", &counts)?;
    shows(sandbox, "perfquery", &["PortXmitData: 0 PortRcvData: 51200 PortXmitPkts: 0"])?;
    shows(sandbox, "perfquery -x 2", &["PortXmitData: 51200 PortRcvData: 0 PortXmitPkts: 50"])?;
    let side = |card| on_two_cards(sandbox, &format!("ibv_rc_pingpong -n 50 -c -d {card}"));
    let [server, _] = job::run_pair(side("mlx5_0"), side("mlx5_1"))?;
    ensure!(server.stdout.contains("remote address: LID 0x0002"), "{server}");
    Ok(())
}

#[test]
fn a_bad_number_of_cards_is_named() -> Result<()> {
    let sandbox = Sandbox::new()?;
    for count in ["0", "-1", "9", "two"] {
        assert_refused(&mut sandbox.umlx5(&format!("run --devices {count} true")), 125, "1 to 8")?;
    }
    job::run(&mut on_two_cards(&sandbox, "true"))?;
    assert_refused(&mut sandbox.umlx5("env --fabric fabric --devices 3"), 125, "devices=2")
}

#[test]
fn env_leads_a_cleared_environment_to_the_cards() -> Result<()> {
    let sandbox = Sandbox::new()?;
    let fabric = "it's \"$(touch injected)\" `x`\n\\";
    let script = job::run(sandbox.umlx5("env --devices 2 --fabric").arg(fabric))?.stdout;
    let script = format!(r#"{script} ibv_devinfo -d mlx5_1 && printf %s "$UMLX5_FABRIC""#);
    let outcome = job::run(sandbox.outside("sh").args(["-c", &script]))?;
    ensure!(
        outcome.stdout.contains("PORT_ACTIVE") && outcome.stdout.ends_with(fabric),
        "{outcome}"
    );
    ensure!(!sandbox.path("injected").exists());
    Ok(())
}
