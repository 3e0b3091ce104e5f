//! The engine's modules import one another in one direction only.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

fn source(path: &Path) -> String {
    match fs::read_dir(path) {
        Ok(entries) => entries.map(|entry| source(&entry.unwrap().path())).collect(),
        Err(_) => fs::read_to_string(path).unwrap(),
    }
}

/// The names that follow `crate::`. For `crate::{...}`, all those in the statement.
fn imports(source: &str) -> BTreeSet<String> {
    let names = source.split("crate::").skip(1).flat_map(|rest| {
        let count = if rest.starts_with('{') { usize::MAX } else { 1 };
        rest.split(';').next().unwrap().split(|it: char| !it.is_alphanumeric() && it != '_').take(count)
    });
    names.map(str::to_lowercase).collect()
}

#[test]
fn modules_form_no_import_cycle() {
    let mut left = BTreeMap::new();
    for entry in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/src")).unwrap() {
        let path = entry.unwrap().path();
        left.insert(path.file_stem().unwrap().to_str().unwrap().to_owned(), imports(&source(&path)));
    }
    assert!(left["engine"].contains("catalog"));
    while !left.is_empty() {
        let is_lowest = |name: &&String| left[*name].iter().all(|used| used == *name || !left.contains_key(used));
        let lowest = left.keys().find(is_lowest).cloned();
        left.remove(&lowest.unwrap_or_else(|| panic!("there is an import cycle among {:?}", left.keys())));
    }
}
