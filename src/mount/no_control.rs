//! Takes the place of the control socket in a build without the mount, which can reach no daemon.

use std::fs::File;
use std::path::Path;

use super::request::Request;
use crate::heal::Event;
use crate::os::mounts::Mount;

pub enum Client {}

impl Client {
    pub fn connect(mount: &Mount) -> anyhow::Result<Self> {
        let point = mount.point.display();
        anyhow::bail!("{point} is mounted, and this palacefs was built without the mount; unmount it first")
    }

    pub fn ask<T>(&mut self, _: &Request, _: &dyn Fn(Event)) -> anyhow::Result<T> {
        match *self {}
    }

    pub fn covered(&mut self) -> anyhow::Result<File> {
        match *self {}
    }

    pub fn is_gated(&mut self, _: &Path) -> bool {
        match *self {}
    }
}
