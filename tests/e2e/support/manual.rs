//! The examples in the docs, so that tests can follow them as written.

use std::path::Path;

/// The code blocks of one language in a section of `docs/PAGE`, which begins with `heading`.
#[track_caller]
pub fn examples(page: &str, heading: &str, language: &str) -> Vec<String> {
    let path = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("docs")
        .join(page);
    let text = std::fs::read_to_string(path).unwrap();
    let (_, section) = text.split_once(&format!("# {heading}\n")).unwrap();
    let section = section.split("\n## ").next().unwrap();
    let blocks = section.split("```").skip(1).step_by(2);
    let own = blocks.filter_map(|block| block.strip_prefix(&format!("{language}\n")));
    let own = Vec::from_iter(own.map(String::from));
    assert!(!own.is_empty(), "{page} has no {language} under {heading}");
    own
}
