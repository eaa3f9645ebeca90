//! Choosing a card: `umlx5 cards`, and the options of `umlx5 run`.

use anyhow::Result;
use xtask::job;

use crate::cases::PROGRAM;
use crate::run::assert_refused;
use crate::sandbox::Sandbox;

/// What `ibv_devinfo -v` says of `attribute`, after the words of `line`.
fn attribute(sandbox: &Sandbox, line: &str, attribute: &str) -> Result<String> {
    let listing = job::run(sandbox.umlx5(line).args(["ibv_devinfo", "-v"]))?.stdout;
    let value =
        listing.lines().find_map(|line| line.trim().strip_prefix(attribute)?.strip_prefix(':'));
    Ok(value.unwrap_or_else(|| panic!("no {attribute} in {listing}")).trim().to_owned())
}

#[test]
fn each_model_identifies_itself() -> Result<()> {
    for (options, part) in
        [("", 0x1021), ("--card ConnectX5", 0x1017), ("--card connect-ib", 0x1011)]
    {
        let found =
            attribute(&Sandbox::new()?, &format!("run --fabric f {options}"), "vendor_part_id")?;
        assert_eq!(found, part.to_string());
    }
    Ok(())
}

#[test]
fn a_nested_run_keeps_the_card() -> Result<()> {
    let (sandbox, outer) =
        (Sandbox::new()?, "run --fabric f --cap log_max_pd=9 --cap log_max_pd=5");
    assert_eq!(attribute(&sandbox, &format!("{outer} ./umlx5 run"), "max_pd")?, "32");
    let mut other_card = sandbox.umlx5(&format!("{outer} ./umlx5 run --card connect-ib true"));
    assert_refused(&mut other_card, 125, "log_max_pd=5")?;
    assert_refused(&mut sandbox.umlx5("run --fabric f true"), 125, "log_max_pd=5")
}

#[test]
fn the_listing_gives_each_model_and_capability() -> Result<()> {
    let listing = job::run(&mut Sandbox::new()?.umlx5("cards"))?.stdout;
    let has_row = |start: &str| {
        listing
            .lines()
            .any(|line| line.split_whitespace().collect::<Vec<_>>().join(" ").starts_with(start))
    };
    assert!(has_row("capability connectx-7 connectx-5 connect-ib"), "{listing}");
    assert!(has_row("umr_extended_translation_offset 1 1 0 0-1"), "{listing}");
    assert!(has_row("log_max_page_size 21 21 21 12-46"), "{listing}");
    Ok(())
}

#[test]
fn a_wrong_choice_names_the_right_ones_and_makes_no_fabric() -> Result<()> {
    let sandbox = Sandbox::new()?;
    for (options, cause) in [
        ("--card cx9", "connectx-7, connectx-5, connect-ib"),
        ("--cap odp=1", "umr_modify_atomic_disabled"),
        ("--cap pg", "NAME=VALUE"),
        ("--cap log_max_page_size=11", "from 12 to 46"),
        ("--cache-profile huge", "small, linux, empty"),
    ] {
        assert_refused(&mut sandbox.umlx5(&format!("run --fabric f {options} true")), 125, cause)?;
    }
    let mut inherited = sandbox.umlx5("run --fabric f true");
    assert_refused(inherited.env("UMLX5_CACHE_PROFILE", "huge"), 125, "UMLX5_CACHE_PROFILE")?;
    assert!(!sandbox.path("f").exists());
    Ok(())
}

#[test]
fn capabilities_are_reported_and_enforced() -> Result<()> {
    for (name, value) in [
        ("umr_extended_translation_offset", "0"),
        ("umr_modify_entity_size_disabled", "1"),
        ("umr_modify_atomic_disabled", "1"),
        ("umr_indirect_mkey_disabled", "1"),
        ("atomic", "0"),
        ("pg", "0"),
        ("log_max_klm_list_size", "3"),
        ("log_max_mkey", "6"),
    ] {
        let sandbox = Sandbox::new()?;
        let mut command = sandbox.umlx5(&format!("run --fabric f --cap {name}={value}"));
        command.arg(sandbox.import(&PROGRAM)?).arg("capabilities_are_reported_and_enforced");
        job::run(command.env("EXPECTED_NAME", name).env("EXPECTED_VALUE", value))?;
    }
    Ok(())
}
