//! What Wireshark makes of a capture.

use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::job;

/// These guess at what a payload is, and call it malformed when they have guessed wrong.
const GUESSERS: [&str; 6] = ["rpcordma", "smc", "smb_direct", "lnet", "nvme-rdma", "iser"];

/// What Wireshark notes of a sound packet whose program has asked for one hop, as the pingpongs do.
const ONE_HOP: &str = r#""Time To Live" only 1"#;

/// The operation code of each packet. It fails unless all are sound RoCEv2.
pub fn decode(file: &Path) -> Result<Vec<u8>> {
    let mut tshark = Command::new("tshark");
    tshark.args(["-n", "-o", "ip.check_checksum:TRUE", "-o", "udp.check_checksum:TRUE"]);
    tshark.args(["-T", "fields", "-r"]).arg(file);
    tshark.args(GUESSERS.iter().flat_map(|name| ["--disable-protocol", name]));
    tshark.args(["-e", "infiniband.bth.opcode", "-e", "_ws.malformed", "-e", "_ws.expert.message"]);
    let report = job::run(&mut tshark)?.stdout;
    let opcode = |(number, line): (usize, &str)| {
        let opcode = line.trim_end().trim_end_matches(ONE_HOP).trim_end().parse();
        ensure!(opcode.is_ok(), "packet {} of {} is unsound: {line}", number + 1, file.display());
        Ok(opcode?)
    };
    let opcodes = report.lines().enumerate().map(opcode).collect::<Result<Vec<_>>>()?;
    ensure!(!opcodes.is_empty(), "{} has no packet", file.display());
    Ok(opcodes)
}
