//! `--fault` and `umlx5 fault`.

use anyhow::{Context, Result, ensure};
use xtask::job::{self, Outcome};

use crate::roce::fresh_address;
use crate::run::assert_refused;
use crate::sandbox::Sandbox;
use crate::trouble::case;

macro_rules! under_faults {
    ($($name:ident in $settings:tt: $spec:literal;)+) => {$(
        in_settings!($name, $settings, |sandbox| {
            job::run(&mut case(sandbox, concat!("--fault ", $spec), stringify!($name))?).map(drop)
        });
    )+};
}

under_faults! {
    third_registration_fails in [normal]: "fail-registration=3";
    second_umr_fails in [normal]: "fail-umr=2";
    third_domain_fails in [normal]: "fail-command=ALLOC_PD:3";
    commands_take_20_ms in [normal]: "slow-firmware=20ms";
    third_request_fails in [normal, no_process_vm]: "fail-request=3";
    sixteen_pages_can_be_locked in [normal]: "memlock";
    locked_pages_are_given_back in [normal]: "memlock=64K";
    what_is_held_back_goes_on in [normal]: "none";
    devx_hears_of_the_port in [normal]: "none";
    connection_carries_everything in [normal, no_process_vm]: "drop=10% --fault delay=100us";
    writes_take_20_ms in [normal]: "delay=20ms";
    port_goes_down_and_comes_up in [normal, no_process_vm, second_rdma_core]: "none";
    card_is_killed in [normal, no_process_vm, second_rdma_core]: "none";
}

#[test]
fn a_seed_decides_what_is_lost() -> Result<()> {
    let sandbox = Sandbox::new()?;
    let arrivals = |seed: u32| -> Result<String> {
        let options = format!("--fault drop=50%,seed={seed}");
        Ok(job::run(&mut case(&sandbox, &options, "unreliable_messages_that_arrive")?)?.stdout)
    };
    let first = arrivals(1)?;
    assert!((16..48).contains(&first.lines().count()), "{first}");
    assert_eq!(arrivals(1)?, first);
    assert_ne!(arrivals(2)?, first);
    Ok(())
}

/// Runs `program` between two loopback addresses, with faults on the client's.
fn on_the_wire(sandbox: &Sandbox, program: &str, spec: &str) -> Result<[Outcome; 2]> {
    let side = |fabric: &str, spec: &str| {
        let address = fresh_address();
        sandbox.umlx5(&format!("run --fabric {fabric} --roce {address} --fault {spec} {program}"))
    };
    job::run_pair(side("server", "none"), side("client", spec))
}

#[test]
fn lost_packets_on_the_wire_are_sent_again() -> Result<()> {
    let sandbox = Sandbox::new()?;
    // It ends by TCP, so a last acknowledgement that is lost does no harm.
    on_the_wire(&sandbox, "ib_send_bw -F -n 50 -s 8192", "drop=5%")?;
    let counted = |name: &str, counter: &str| -> Result<u64> {
        let path = format!("/sys/class/infiniband/mlx5_0/ports/1/counters/{counter}");
        let mut cat = sandbox.umlx5(&format!("run cat {path}"));
        Ok(job::run(cat.env("UMLX5_FABRIC", sandbox.path(name)))?.stdout.trim().parse()?)
    };
    let (sent, received) =
        (counted("client", "port_xmit_packets")?, counted("server", "port_rcv_packets")?);
    ensure!(sent > received + 3, "{sent} packets were sent, and {received} received");
    Ok(())
}

#[test]
fn packets_on_the_wire_are_delayed() -> Result<()> {
    let [_, client] = on_the_wire(&Sandbox::new()?, "ibv_rc_pingpong -g 0 -c -n 10", "delay=20ms")?;
    let before_unit = client.stdout.split(" usec/iter").next().context("it has output")?;
    let micros: f64 = before_unit.rsplit(' ').next().context("it has words")?.parse()?;
    ensure!(micros >= 20_000.0, "{client}");
    Ok(())
}

#[test]
fn mistakes_get_the_nearest_spelling() -> Result<()> {
    let sandbox = Sandbox::new()?;
    for (line, cause) in [
        ("run --fabric f --fault dorp=1% true", "the nearest is drop=SHARE"),
        ("run --fabric f --fault delay=5 true", "such as 50us"),
        ("run --fabric f --fault , true", "no fault is named"),
        ("run --fualt none true", "did you mean --fault?"),
        ("falut none", "did you mean fault?"),
        ("fault prot-down", "the nearest is port-down"),
    ] {
        assert_refused(&mut sandbox.umlx5(line), 125, cause)?;
    }
    let mut inherited = sandbox.command("true");
    assert_refused(inherited.env("UMLX5_FAULT", "kill"), 125, "UMLX5_FAULT: there is no fault")?;
    job::run(&mut sandbox.command("true"))?;
    assert_refused(&mut sandbox.umlx5("fault --fabric fabric none"), 125, "no process")
}
