//! The shape of the source, as `docs/architecture.md` describes it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

/// A module may import only those after it.
const LAYERS: [&str; 17] = [
    "fuzzing",
    "cli",
    "mount",
    "watch",
    "daemon",
    "guard",
    "history",
    "heal",
    "snapshot",
    "replica",
    "index",
    "ledger",
    "mempalace",
    "chroma",
    "store",
    "sqlite",
    "os",
];

struct Source {
    path: PathBuf,
    module: String,
    /// Without its comments.
    code: String,
}

fn sources_in(dir: &Path) -> std::io::Result<Vec<Source>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(dir)? {
        let path = entry?.path();
        if path.is_dir() {
            found.extend(sources_in(&path)?);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            let module = path.with_extension("").iter().nth(1).unwrap_or_default().to_string_lossy().into_owned();
            let text = fs::read_to_string(&path)?;
            let code = text.lines().filter(|line| !line.trim_start().starts_with("//")).collect::<Vec<_>>().join("\n");
            found.push(Source { path, module, code });
        }
    }
    Ok(found)
}

/// The modules that `code` names after `prefix`, also in a group.
fn imports<'a>(code: &'a str, prefix: &str) -> Vec<&'a str> {
    let named = code.split(prefix).skip(1).flat_map(|rest| match rest.strip_prefix('{') {
        Some(group) => group.split(';').next().unwrap_or_default().split(',').collect(),
        None => vec![rest],
    });
    named.filter_map(|path| path.trim_start().split(|c: char| !c.is_alphanumeric() && c != '_').next()).collect()
}

#[test]
fn imports_point_down() {
    let layer = |module: &str| LAYERS.iter().position(|name| *name == module);
    for source in sources_in(Path::new("src")).unwrap().iter().filter(|s| s.module != "lib" && s.module != "main") {
        let own = layer(&source.module).unwrap_or_else(|| panic!("{} is in no layer", source.path.display()));
        for import in imports(&source.code, "crate::") {
            assert!(layer(import).is_none_or(|other| other >= own), "{} imports {import}", source.path.display());
        }
    }
}

/// Modules with one parent, each with those of the others that it imports.
fn siblings(sources: &[Source]) -> BTreeMap<PathBuf, BTreeSet<PathBuf>> {
    let modules: BTreeSet<_> = sources.iter().map(|source| source.path.with_extension("")).collect();
    let imported = |source: &Source| {
        let (own, parent) = (source.path.with_extension(""), source.path.parent().unwrap_or(&source.path));
        let prefix = format!("{}/", parent.display()).replacen("src", "crate", 1).replace('/', "::");
        let names = ["super::", &prefix].into_iter().flat_map(|prefix| imports(&source.code, prefix));
        let others = names.map(|name| parent.join(name)).filter(|other| modules.contains(other) && *other != own);
        (own.clone(), others.collect())
    };
    sources.iter().filter(|source| source.module != "lib" && source.module != "main").map(imported).collect()
}

#[test]
fn no_modules_import_each_other_in_a_circle() {
    let mut left = siblings(&sources_in(Path::new("src")).unwrap());
    while let Some(leaf) = left.keys().find(|module| left[*module].iter().all(|other| !left.contains_key(other))) {
        left.remove(&leaf.clone());
    }
    assert!(left.is_empty(), "there is a circle among {left:?}");
}

#[test]
fn the_guard_asks_its_host_for_the_time_and_about_processes() {
    let sources = sources_in(Path::new("src")).unwrap();
    for source in sources.iter().filter(|s| s.module == "guard" && !s.path.starts_with("src/guard/model")) {
        // The coordinator times its own waits for a lock.
        let clock = (!source.path.ends_with("coordinator.rs")).then_some("Instant::now");
        for word in ["store::now", ".is_dying()", ".is_stopped()", ".process()"].into_iter().chain(clock) {
            assert!(!source.code.contains(word), "{} uses {word}", source.path.display());
        }
    }
}

#[test]
fn only_os_and_mount_know_the_system() {
    for source in sources_in(Path::new("src")).unwrap().iter().filter(|s| s.module != "os" && s.module != "mount") {
        for word in ["std::os::", "nix::", "rustix::", "libc::", "\"/proc"] {
            assert!(!source.code.contains(word), "{} uses {word}", source.path.display());
        }
    }
}

#[test]
fn only_two_files_know_whether_the_mount_is_built() {
    let sources = sources_in(Path::new("src")).unwrap();
    let knows = |source: &&Source| {
        ["(mount)", "\"mount\")"]
            .iter()
            .any(|word| source.code.lines().any(|line| line.contains("cfg") && line.contains(word)))
    };
    let mut found: Vec<_> = sources.iter().filter(knows).map(|source| source.path.as_path()).collect();
    found.sort();
    assert_eq!(found, ["src/lib.rs", "src/mount.rs"].map(Path::new));
}
