//! `scripts/demo`, the first thing that a new user runs.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::support::*;

#[test]
fn the_demo_shows_changes_and_a_reorg_and_ends_matching_its_source() {
    let kafka = cfg!(feature = "kafka").then_some("--kafka");
    let temp = temp_dir();
    let mut command = script("demo");
    command.args(["--seconds", "4"]).args(kafka);
    command
        .env("GRAPHTAP_BIN", env!("CARGO_BIN_EXE_graphtap"))
        .env("TMPDIR", temp.path());
    let mut demo = Process::spawn("the demo", &mut command);

    assert!(demo.wait().success());
    for text in [
        "psql postgres://",
        "insert  account-",
        "leaders account-",
        "Reorg",
        "matches the source",
    ] {
        assert!(demo.stdout().contains(text), "no {text:?}");
    }
    assert_eq!(demo.stdout().contains("kafka  account-"), kafka.is_some());
    assert_eq!(
        temp.path().read_dir().unwrap().count(),
        0,
        "files left behind"
    );
}

#[test]
fn the_demo_builds_only_the_sinks_that_it_uses() {
    let temp = temp_dir();
    let cargo = temp.path().join("cargo");
    fs::write(&cargo, "#!/bin/sh\necho \"cargo $*\"\nexit 1\n").unwrap();
    fs::set_permissions(&cargo, fs::Permissions::from_mode(0o755)).unwrap();
    let path = format!(
        "{}:{}",
        temp.path().display(),
        std::env::var("PATH").unwrap()
    );
    for (args, features) in [(&[][..], ""), (&["--kafka"], " --features kafka")] {
        let mut demo = script("demo");
        demo.args(args)
            .env("PATH", &path)
            .env_remove("GRAPHTAP_BIN");
        assert_eq!(
            String::from_utf8(demo.output().unwrap().stdout).unwrap(),
            format!("cargo build --locked --no-default-features{features}\n")
        );
    }
}

#[test]
fn a_scripts_usage_is_its_opening_comment_without_the_linters_line() {
    let output = script("install").output().unwrap();
    let usage = String::from_utf8(output.stderr).unwrap();

    assert_eq!(output.status.code(), Some(2));
    assert!(usage.starts_with("Usage: scripts/install"), "{usage}");
    assert!(!usage.contains("shellcheck"), "{usage}");
}
