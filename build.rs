//! Sets `cfg(mount)` where the mount is wanted and can work, so that a plain build succeeds on any system,
//! and sizes the stack on Windows.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(mount)");
    let is_linux = std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux");
    if is_linux && std::env::var_os("CARGO_FEATURE_MOUNT").is_some() {
        println!("cargo::rustc-cfg=mount");
    }
    // The main thread gets the stack that it has on Unix.
    match std::env::var("CARGO_CFG_TARGET_ENV").as_deref() {
        _ if std::env::var_os("CARGO_CFG_WINDOWS").is_none() => {}
        Ok("msvc") => println!("cargo::rustc-link-arg-bins=/STACK:8388608"),
        _ => println!("cargo::rustc-link-arg-bins=-Wl,--stack,8388608"),
    }
}
