//! The source's shape: no files import each other, and no type's methods are spread over files.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use regex::Regex;

/// Each module's path, such as `["sink", "file"]`, and its text without unit tests.
fn modules(folder: &Path, path: &[String], found: &mut BTreeMap<Vec<String>, String>) {
    for entry in std::fs::read_dir(folder).unwrap() {
        let file = entry.unwrap().path();
        let name = file.file_stem().unwrap().to_str().unwrap().to_owned();
        let own = [path, std::slice::from_ref(&name)].concat();
        if file.is_dir() {
            modules(&file, &own, found);
        } else if file.extension().is_some_and(|kind| kind == "rs") && name != "tests" {
            let text = std::fs::read_to_string(&file).unwrap();
            let text = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
            let code = text
                .lines()
                .filter(|line| !line.trim_start().starts_with("//"));
            let key = if name == "mod" { path.into() } else { own };
            found.insert(key, Vec::from_iter(code).join("\n"));
        }
    }
}

fn source() -> BTreeMap<Vec<String>, String> {
    let mut found = BTreeMap::new();
    modules(
        &Path::new(env!("CARGO_MANIFEST_DIR")).join("src"),
        &[],
        &mut found,
    );
    found
}

/// A module depends on a sibling if it, or anything inside it, names that or anything inside that.
#[test]
fn no_modules_import_each_other() {
    let (source, mut imports) = (source(), BTreeMap::<_, BTreeSet<_>>::new());
    let paths = Regex::new(r"\b(crate|super(?:::super)*)::(\{[^;]*\}|[a-z_0-9:]+)").unwrap();
    for (module, text) in &source {
        for found in paths.captures_iter(text) {
            let up = found[1].matches("super").count();
            let base = if up == 0 {
                &[]
            } else {
                &module[..module.len() - up]
            };
            for item in found[2].split([',', '{', '}']) {
                let named = base
                    .iter()
                    .map(String::as_str)
                    .chain(item.trim().split("::"));
                let named = Vec::from_iter(named.map(String::from));
                let fork = module.iter().zip(&named).position(|(a, b)| a != b);
                if let Some(fork) = fork.filter(|fork| source.contains_key(&named[..=*fork])) {
                    let (from, to) = (module[..=fork].join("::"), named[..=fork].join("::"));
                    imports.entry(from).or_default().insert(to);
                }
            }
        }
    }
    assert!(imports["runtime"].contains("engine"));
    // Whatever imports nothing, or is imported by nothing, is on no cycle.
    loop {
        let before = imports.clone();
        imports
            .values_mut()
            .for_each(|all| all.retain(|to| before.contains_key(to)));
        imports.retain(|from, to| !to.is_empty() && before.values().any(|all| all.contains(from)));
        if imports == before {
            break;
        }
    }
    assert_eq!(imports, BTreeMap::new());
}

#[test]
fn a_types_methods_are_in_the_file_that_declares_it() {
    let blocks =
        Regex::new(r"(?m)^impl(?:<[^{\n]*?>)? (\w+)(?:<[^{\n ]*(?:, [^{\n ]*)*>)? \{").unwrap();
    let mut elsewhere = Vec::new();
    for (module, text) in source() {
        for name in blocks.captures_iter(&text).map(|found| found[1].to_owned()) {
            let declared = Regex::new(&format!(r"\b(struct|enum) {name}\b")).unwrap();
            elsewhere.extend(
                (!declared.is_match(&text)).then(|| format!("{name} in {}", module.join("::"))),
            );
        }
    }
    assert_eq!(elsewhere, [""; 0]);
}
