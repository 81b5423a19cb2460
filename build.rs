//! Sets `cfg(mount)` where the mount is wanted and can work, so that a plain build succeeds on any system.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(mount)");
    let is_linux = std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux");
    if is_linux && std::env::var_os("CARGO_FEATURE_MOUNT").is_some() {
        println!("cargo::rustc-cfg=mount");
    }
}
