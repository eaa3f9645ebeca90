//! libFuzzer on the target that `UMLX5_FUZZ_TARGET` names, with its seeds put in `UMLX5_FUZZ_CORPUS`.
//! With no target, it lists them.

#![no_main]

use std::path::PathBuf;
use std::sync::OnceLock;
use std::{env, fs, process};

use umlx5_fuzz::{Rig, TARGETS, Target};

static CHOSEN: OnceLock<(&Target, Rig)> = OnceLock::new();

fn choose() -> (&'static Target, Rig) {
    let name = env::var("UMLX5_FUZZ_TARGET").unwrap_or_default();
    let Some(target) = TARGETS.iter().find(|target| target.name == name) else {
        TARGETS.iter().for_each(|target| println!("{}", target.name));
        process::exit((!name.is_empty()).into());
    };
    if let Some(corpus) = env::var_os("UMLX5_FUZZ_CORPUS").map(PathBuf::from) {
        for (index, seed) in (target.seeds)().iter().enumerate() {
            fs::write(corpus.join(format!("seed-{index}")), seed).expect("the corpus is writable");
        }
    }
    (target, Rig::new().expect("the rig can be built"))
}

libfuzzer_sys::fuzz_target!(init: CHOSEN.get_or_init(choose), |input: &[u8]| {
    let (target, rig) = CHOSEN.get_or_init(choose);
    (target.run)(rig, input);
});
