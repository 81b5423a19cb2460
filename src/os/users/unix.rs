use std::path::PathBuf;

#[derive(Clone, Debug, PartialEq, Eq, derive_more::Display)]
pub struct User(pub(in crate::os) u32);

impl User {
    pub fn own() -> Self {
        Self(nix::unistd::geteuid().as_raw())
    }

    /// Whether it can do anything to anyone's files.
    pub fn is_root(&self) -> bool {
        self.0 == 0
    }
}

/// The home directory in this user's account, whatever the environment says.
pub fn own_home() -> Option<PathBuf> {
    Some(nix::unistd::User::from_uid(nix::unistd::getuid()).ok()??.dir)
}

pub fn home_of(user: &str) -> Option<PathBuf> {
    Some(nix::unistd::User::from_name(user).ok()??.dir)
}

/// Where this user's programs keep their data.
pub fn data_dir() -> Option<PathBuf> {
    dirs::data_local_dir()
}
