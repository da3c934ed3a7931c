//! The files in `fixtures/`, which has a folder for each scenario.

use std::path::{Path, PathBuf};

pub fn fixtures(scenario: &str) -> PathBuf {
    let folder = "tests/e2e/released/fixtures";
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join(folder)
        .join(scenario)
}

pub fn fixture(scenario: &str, name: &str) -> String {
    std::fs::read_to_string(fixtures(scenario).join(name)).unwrap()
}

pub fn fixture_lines(scenario: &str, name: &str) -> Vec<String> {
    fixture(scenario, name).lines().map(Into::into).collect()
}
