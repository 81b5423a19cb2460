//! The shape of the source, as `docs/architecture.md` describes it.

use std::fs;
use std::path::{Path, PathBuf};

/// A module may import only those after it.
const LAYERS: [&str; 12] =
    ["cli", "mount", "guard", "heal", "snapshot", "index", "ledger", "mempalace", "chroma", "store", "sqlite", "os"];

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

/// The modules that `code` names from the crate's root, also in a group.
fn imports(code: &str) -> Vec<&str> {
    let named = code.split("crate::").skip(1).flat_map(|rest| match rest.strip_prefix('{') {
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
        for import in imports(&source.code) {
            assert!(layer(import).is_none_or(|other| other >= own), "{} imports {import}", source.path.display());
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
fn only_the_roots_know_whether_the_mount_is_built() {
    let sources = sources_in(Path::new("src")).unwrap();
    let knows = |source: &&Source| {
        ["(mount)", "\"mount\")"]
            .iter()
            .any(|word| source.code.lines().any(|line| line.contains("cfg") && line.contains(word)))
    };
    let mut found: Vec<_> = sources.iter().filter(knows).map(|source| source.path.as_path()).collect();
    found.sort();
    assert_eq!(found, ["src/cli.rs", "src/lib.rs", "src/mount.rs"].map(Path::new));
}
