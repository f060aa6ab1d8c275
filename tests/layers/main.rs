//! Imports point one way, in Rust and in the kernels.

mod modules;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

/// From the top down. The names of one layer may not use each other.
type Layers = &'static [&'static [&'static str]];

const SRC: Layers = &[
    &["reference", "testing"],
    &["buffer"],
    &["backend"],
    &["protocol"],
    &["api"],
    &["network"],
    &["kernel_args"],
    &["memory"],
    &["group"],
    &["sys"],
    &["error"],
];

const CSRC: Layers = &[
    &["throughput", "low_latency", "internode", "replicas", "compat", "probe"],
    &["routing"],
    &["copy"],
    &["comm"],
    &["common"],
    &["kernel_args.h"],
    &["proxy_args.h", "replica_args.h"],
];

/// Which module or file uses which. Each is a path, such as `["comm", "signal.cuh"]`.
type Imports = BTreeSet<(Vec<String>, Vec<String>)>;

fn upward_imports(imports: &Imports, layers: Layers) -> Vec<String> {
    let depth = |name: &String| {
        let depth = layers.iter().position(|layer| layer.contains(&name.as_str()));
        depth.unwrap_or_else(|| panic!("{name} is in no layer; add it to one in this test"))
    };
    let is_upward = |(from, to): &&(Vec<_>, Vec<_>)| match (from.first(), to.first()) {
        (Some(from), Some(to)) => from != to && depth(to) <= depth(from),
        _ => false,
    };
    let describe =
        |(from, to): &(Vec<_>, Vec<_>)| format!("{} -> {}", from.join("/"), to.join("/"));
    imports.iter().filter(is_upward).map(describe).collect()
}

/// The imports that lie on a circle among the entries of a folder. A module and its own children
/// may use each other, as when each child adds methods to the parent's type.
fn circular_imports(imports: &Imports) -> Vec<String> {
    let mut uses = BTreeMap::<_, BTreeSet<_>>::new();
    for (from, to) in imports {
        if let Some(fork) = from.iter().zip(to).position(|(from, to)| from != to) {
            uses.entry(from[..=fork].join("/")).or_default().insert(to[..=fork].join("/"));
        }
    }
    let reaches = |start: &String, goal: &String| {
        let (mut seen, mut pending) = (BTreeSet::new(), vec![start]);
        while let Some(next) = pending.pop() {
            pending.extend(uses.get(next).into_iter().flatten().filter(|&used| seen.insert(used)));
        }
        seen.contains(goal)
    };
    let edges = uses.iter().flat_map(|(from, used)| used.iter().map(move |to| (from, to)));
    edges
        .filter(|(from, to)| reaches(to, from))
        .map(|(from, to)| format!("{from} -> {to}"))
        .collect()
}

fn files_under(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect()
}

fn includes(root: &Path) -> Imports {
    let split = |path: &str| path.split('/').map(String::from).collect::<Vec<_>>();
    let mut imports = Imports::new();
    for file in files_under(root) {
        let name = file.strip_prefix(root).unwrap().to_str().unwrap();
        for line in fs::read_to_string(&file).unwrap().lines() {
            if let Some(rest) = line.trim_start().strip_prefix("#include \"") {
                let header = rest.split('"').next().unwrap();
                assert!(root.join(header).is_file(), "{name} must name {header} from the root");
                imports.insert((split(name), split(header)));
            }
        }
    }
    imports
}

/// The Rust files under `folder` with a line that starts with `attribute`.
fn files_with(attribute: &str, folder: impl AsRef<Path>) -> Vec<String> {
    let has_it = |file: &PathBuf| {
        file.extension().is_some_and(|extension| extension == "rs")
            && fs::read_to_string(file).unwrap().lines().any(|l| l.trim().starts_with(attribute))
    };
    let files = files_under(folder.as_ref()).into_iter().filter(has_it);
    files.map(|file| file.display().to_string()).collect()
}

#[track_caller]
fn assert_none(found: Vec<String>, rule: &str) {
    assert!(found.is_empty(), "{rule}:\n  {}", found.join("\n  "));
}

#[test]
fn the_crate_imports_only_from_lower_layers() {
    let imports = modules::imports(Path::new("src/lib.rs"));
    assert_none(upward_imports(&imports, SRC), "these imports do not point down");
}

#[test]
fn no_modules_import_each_other() {
    let roots = ["src/lib.rs", "src/bin/ferro-ep/main.rs", "python/src/lib.rs", "c/src/lib.rs"];
    let circles = roots.into_iter().flat_map(|root| {
        let found = circular_imports(&modules::imports(Path::new(root)));
        found.into_iter().map(move |import| format!("under {root}: {import}"))
    });
    assert_none(circles.collect(), "these imports form circles");
}

#[test]
fn the_kernels_include_only_lower_layers_and_in_no_circle() {
    let includes = includes(Path::new("csrc"));
    assert_none(upward_imports(&includes, CSRC), "these includes do not point down");
    assert_none(circular_imports(&includes), "these includes form circles");
}

#[test]
fn every_module_lies_where_its_name_says() {
    for folder in ["src", "python/src", "c/src", "tests", "benches", "examples"] {
        assert_none(files_with("#[path", folder), "move the module instead of naming its path");
    }
}

/// That program has its own `main`, so the compiler would drop such a function without a word.
#[test]
fn the_conformance_suite_has_no_test_attribute() {
    assert_none(files_with("#[test]", "tests/conformance"), "list the function in a table instead");
}

fn tree(files: &[(&str, &str)]) -> tempfile::TempDir {
    let root = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let path = root.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    root
}

#[test]
fn a_wrong_import_is_found_however_it_is_written() {
    let check = |error_rs| {
        let root = tree(&[
            ("lib.rs", "mod buffer; mod error; pub use buffer::Buffer;"),
            ("buffer/mod.rs", "mod heap; pub use heap::Heap as Buffer;"),
            ("buffer/heap.rs", "use crate::error::Error; pub struct Heap;"),
            ("error.rs", error_rs),
        ]);
        let imports = modules::imports(&root.path().join("lib.rs"));
        (upward_imports(&imports, SRC), circular_imports(&imports))
    };
    assert_eq!(check("#[cfg(test)] mod tests { use crate::Buffer; }"), (vec![], vec![]));
    for error_rs in [
        "use crate::buffer::heap::Heap;",
        "use crate::{Buffer as B};",
        "use super::buffer::heap::*;",
        "fn f(_: crate::Buffer) {}",
        "fn f() { assert!(crate::buffer::Buffer::ready()) }",
    ] {
        let (upward, circular) = check(error_rs);
        assert_eq!(upward, ["error -> buffer/heap"], "{error_rs}");
        assert_eq!(circular, ["buffer -> error", "error -> buffer"], "{error_rs}");
    }
}

#[test]
fn a_wrong_include_or_attribute_is_found() {
    let root = tree(&[
        ("comm/a.cuh", "#include \"comm/b.cuh\""),
        ("comm/b.cuh", "#include \"comm/a.cuh\""),
        ("throughput/c.cu", "#include \"comm/a.cuh\"\n#include \"low_latency/d.cuh\""),
        ("low_latency/d.cuh", ""),
        ("moved.rs", "#[path = \"elsewhere.rs\"]\nmod moved;"),
    ]);
    let includes = includes(root.path());
    assert_eq!(upward_imports(&includes, CSRC), ["throughput/c.cu -> low_latency/d.cuh"]);
    assert_eq!(
        circular_imports(&includes),
        ["comm/a.cuh -> comm/b.cuh", "comm/b.cuh -> comm/a.cuh"]
    );
    assert_eq!(files_with("#[path", root.path()).len(), 1);
}
