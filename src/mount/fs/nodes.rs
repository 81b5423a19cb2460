//! The inodes that the kernel knows, and the way from each to its file under the mount.
//!
//! A node is found by its names, so the number of descriptors does not grow with the number of files. Its id is the
//! real inode number wherever that is free, which keeps `st_ino` the same with and without the mount.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use fuser::INodeNo;
use nix::fcntl::{FcntlArg, OFlag, SealFlag, fcntl, openat};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::stat::Mode;
use parking_lot::{RwLock, RwLockUpgradableReadGuard};
use rustc_hash::FxHashMap;

use super::errno;
use super::freshness::Freshness;
use crate::chroma::SegmentId;
use crate::chroma::names::{self, Part};
use crate::guard::Private;
use crate::os::disk::{Stamp, if_found};
use crate::os::file::{FileId, Meta, Stat};

/// A name in a directory, as it is on disk.
pub type Link = (INodeNo, OsString);

/// What becomes of an open of a node.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Entry {
    Counted,
    /// The name must be looked up again.
    Outdated,
    /// A database that was changed under the mount, and whose node is still open.
    StaleInUse,
}

/// With the writeback cache the kernel believes its own size and mtime of a file, whatever it is told. The guard swaps
/// index files behind its back, so each state of one gets a node of its own.
#[derive(Clone, Copy, PartialEq, Eq)]
enum NodeKind {
    Ordinary,
    IndexFile(Stamp),
    /// An index file whose size or mtime in the kernel is that of writes that were only staged.
    Retired,
    /// One session's writes to an index file.
    Scratch,
    /// A file that was changed under the mount, from an old working directory or through an earlier bind mount.
    Outdated,
}

struct Node {
    key: FileId,
    kind: NodeKind,
    /// An index file that has been written to past the page cache, which may now be wrong.
    written: bool,
    /// The handles on an ordinary file.
    handles: u32,
    freshness: Freshness,
    lookups: u64,
    links: Vec<Link>,
    /// For a file that its names may no longer lead to.
    held: Option<Arc<File>>,
}

impl Node {
    /// One that the kernel is about to be told of, and that has no name yet.
    fn new(held: Option<Arc<File>>, meta: &Meta, kind: NodeKind) -> Self {
        let freshness = Freshness::new(meta);
        Self { key: meta.id(), kind, written: false, handles: 0, freshness, lookups: 1, links: Vec::new(), held }
    }

    /// The kernel does not say by which of its names a file is opened.
    fn is_database(&self) -> bool {
        self.links.iter().any(|(_, name)| names::is_database(name.as_ref()))
    }

    /// `None` if that is not this node's file.
    fn stat(&self, file: &File) -> Option<Meta> {
        file.stat().ok().filter(|meta| self.is_file(meta))
    }

    fn is_file(&self, found: &Meta) -> bool {
        found.id() == self.key
    }
}

#[derive(Default)]
struct Table {
    nodes: FxHashMap<INodeNo, Node>,
    by_link: FxHashMap<Link, INodeNo>,
    by_key: FxHashMap<FileId, INodeNo>,
    invented: u64,
}

/// An index file's place: its palace's node, its segment and its part.
pub type IndexPlace = (INodeNo, SegmentId, Part);

pub struct Nodes {
    root: Arc<File>,
    device: u64,
    /// Stands behind every scratch file.
    blank: Arc<File>,
    table: RwLock<Table>,
}

/// A descriptor that only names a directory's entry.
pub fn child(dir: &File, name: &OsStr) -> io::Result<File> {
    Ok(openat(dir, name, OFlag::O_PATH | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC, Mode::empty())?.into())
}

/// An empty file that is on no disk, and cannot be filled.
pub fn blank() -> io::Result<File> {
    let file = File::from(memfd_create("blank", MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING)?);
    fcntl(&file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_GROW))?;
    Ok(file)
}

fn segment_named(name: &OsStr) -> Option<SegmentId> {
    SegmentId::parse(name.to_str()?)
}

impl Nodes {
    pub fn new(root: Arc<File>) -> io::Result<Self> {
        let meta = root.stat()?;
        let node = Node::new(Some(root.clone()), &meta, NodeKind::Ordinary);
        let table = Table { nodes: FxHashMap::from_iter([(INodeNo::ROOT, node)]), ..Table::default() };
        Ok(Self { root, device: meta.dev(), blank: Arc::new(blank()?), table: RwLock::new(table) })
    }

    pub fn locate(&self, id: INodeNo) -> io::Result<Arc<File>> {
        if id == INodeNo::ROOT { Ok(self.root.clone()) } else { self.table.read().locate(id) }
    }

    /// Fails with `ESTALE` if a newer node stands for the file that this one's name leads to. A change through the old one
    /// would look to it like a change from under the mount.
    pub fn locate_own(&self, id: INodeNo) -> io::Result<Arc<File>> {
        let file = self.locate(id)?;
        let (meta, table) = (file.stat()?, self.table.read());
        let is_old = |node: &Node| match node.kind {
            NodeKind::Ordinary => !meta.is_dir() && !node.is_file(&meta),
            kind => kind == NodeKind::Outdated,
        };
        let has_other_node = table.by_key.get(&meta.id()).is_some_and(|other| *other != id);
        if has_other_node && table.nodes.get(&id).is_some_and(is_old) { Err(errno(libc::ESTALE)) } else { Ok(file) }
    }

    pub fn link_of(&self, id: INodeNo) -> Option<Link> {
        self.table.read().nodes.get(&id)?.links.last().cloned()
    }

    pub fn links_of(&self, id: INodeNo) -> Vec<Link> {
        self.table.read().nodes.get(&id).map(|node| node.links.clone()).unwrap_or_default()
    }

    pub fn id_at(&self, link: &Link) -> Option<INodeNo> {
        self.table.read().by_link.get(link).copied()
    }

    pub fn index_place(&self, link: &Link) -> Option<IndexPlace> {
        self.table.read().index_place(link)
    }

    pub fn is_retired(&self, id: INodeNo) -> bool {
        self.table.read().nodes.get(&id).is_some_and(|node| node.kind == NodeKind::Retired)
    }

    pub fn is_scratch(&self, id: INodeNo) -> bool {
        self.table.read().nodes.get(&id).is_some_and(|node| node.kind == NodeKind::Scratch)
    }

    /// Whether the kernel's idea of this node still fits the file that its name leads to.
    pub fn is_current(&self, id: INodeNo) -> bool {
        let table = self.table.read();
        let Some((node, link)) = table.nodes.get(&id).and_then(|node| Some((node, node.links.last()?))) else {
            return true;
        };
        if table.index_place(link).is_none() {
            return node.kind == NodeKind::Ordinary;
        }
        let found = table.locate(link.0).and_then(|dir| child(&dir, &link.1)?.stat());
        found.is_ok_and(|meta| node.kind == NodeKind::IndexFile(Stamp::of(&meta)))
    }

    /// Counts one more handle on a file, unless it has changed under the mount, so that the kernel's pages and size are
    /// another file's. Its name then gets a new node, but not while this one is open: two nodes would not share their
    /// locks. Until then a database cannot be opened, since a commit that is built on the old pages would corrupt it.
    pub fn enter(&self, id: INodeNo) -> Entry {
        let mut table = self.table.write();
        let found = if_found(table.locate(id).and_then(|file| file.stat()));
        let Some(node) = table.nodes.get_mut(&id) else { return Entry::Counted };
        if let (NodeKind::Ordinary, Ok(found)) = (node.kind, found) {
            match (found.filter(|meta| node.is_file(meta)).map(|meta| node.freshness.is_stale(&meta)), node.handles) {
                (None | Some(true), 0) => node.kind = NodeKind::Outdated,
                // It stays its file's node, under whichever name that file is found next.
                (None, _) => return Entry::Outdated,
                (Some(true), _) if node.is_database() => return Entry::StaleInUse,
                _ => {}
            }
        }
        if node.kind == NodeKind::Outdated {
            return Entry::Outdated;
        }
        node.handles += 1;
        Entry::Counted
    }

    /// Returns whether this is the first open of a stale database that is refused.
    pub fn note_refusal(&self, id: INodeNo) -> bool {
        self.table.write().nodes.get_mut(&id).is_some_and(|node| node.freshness.note_refusal())
    }

    /// Counts the handle with which a file was made.
    pub fn enter_new(&self, id: INodeNo) {
        self.table.write().nodes.entry(id).and_modify(|node| node.handles += 1);
    }

    /// Counts one handle less.
    pub fn leave(&self, id: INodeNo) {
        self.table.write().nodes.entry(id).and_modify(|node| node.handles = node.handles.saturating_sub(1));
    }

    /// Runs `change`, which changes a node's file in a way that the kernel sees. The size and time are read under the lock,
    /// or they could be older than those that another thread has noted.
    pub fn change<T>(&self, id: INodeNo, file: &File, change: impl FnOnce() -> T) -> T {
        self.table.write().nodes.entry(id).and_modify(|node| node.freshness.begin_change(node.stat(file).as_ref()));
        let outcome = change();
        self.table.write().nodes.entry(id).and_modify(|node| node.freshness.end_change(node.stat(file).as_ref()));
        outcome
    }

    /// Whether a node is a database that was changed under the mount.
    pub fn is_stale_database(&self, id: INodeNo) -> bool {
        let table = self.table.read();
        table.nodes.get(&id).filter(|node| node.is_database()).is_some_and(|node| {
            table.locate(id).ok().and_then(|file| node.stat(&file)).is_some_and(|meta| node.freshness.is_stale(&meta))
        })
    }

    /// Whether the page cache of an index file's node can only hold bytes of this very file.
    pub fn may_cache(&self, id: INodeNo, file: &Meta) -> bool {
        self.table
            .read()
            .nodes
            .get(&id)
            .is_some_and(|node| node.kind == NodeKind::IndexFile(Stamp::of(file)) && !node.written)
    }

    pub fn retire(&self, id: INodeNo) {
        if self.is_retired(id) || self.is_scratch(id) {
            return;
        }
        self.table.write().nodes.entry(id).and_modify(|node| node.kind = NodeKind::Retired);
    }

    /// The kernel has seen this change to an index file, so its node can stay.
    pub fn restamp(&self, id: INodeNo, meta: &Meta) {
        if let Some(node) = self.table.write().nodes.get_mut(&id)
            && node.is_file(meta)
            && matches!(node.kind, NodeKind::IndexFile(_))
        {
            (node.kind, node.written) = (NodeKind::IndexFile(Stamp::of(meta)), true);
        }
    }

    /// Finds a name, and counts one more reference by the kernel.
    pub fn look_up(&self, link: &Link) -> io::Result<(INodeNo, Meta)> {
        let table = self.table.upgradable_read();
        let file = child(&*table.locate(link.0)?, &link.1)?;
        let meta = file.stat()?;
        let is_index_file = meta.is_file() && table.index_place(link).is_some();
        let kind = if is_index_file { NodeKind::IndexFile(Stamp::of(&meta)) } else { NodeKind::Ordinary };
        let fits = |id: &INodeNo| {
            table.nodes.get(id).is_some_and(|node| {
                // A segment stays the same directory to its users when the guard swaps a generation in.
                let swapped =
                    || meta.is_dir() && !table.by_key.contains_key(&node.key) && segment_named(&link.1).is_some();
                node.kind == kind && (node.is_file(&meta) || swapped())
            })
        };
        let same_file = |id: &INodeNo| {
            // The number of an inode that is open cannot have passed to another file.
            let is_open = table.nodes.get(id).is_some_and(|node| node.handles > 0);
            fits(id) && (is_open || table.locate(*id).and_then(|file| file.stat()).is_ok_and(|m| m.id() == meta.id()))
        };
        let known = table
            .by_link
            .get(link)
            .copied()
            .filter(fits)
            .or_else(|| table.by_key.get(&meta.id()).copied().filter(same_file));

        let mut table = RwLockUpgradableReadGuard::upgrade(table);
        let id = known.unwrap_or_else(|| {
            let real = (meta.dev() == self.device).then(|| meta.ino());
            let id =
                table.insert(real, Node { lookups: 0, ..Node::new(is_index_file.then(|| file.into()), &meta, kind) });
            // Only what can have a second name is found by its inode.
            if !meta.is_dir() && !is_index_file {
                table.by_key.insert(meta.id(), id);
            }
            id
        });
        table.attach(id, link);
        table.nodes.entry(id).and_modify(|node| node.lookups += 1);
        Ok((id, meta))
    }

    /// A new node for an index file, which no later lookup of its name finds.
    pub fn look_up_private(&self, link: &Link, private: Private) -> io::Result<(INodeNo, Meta)> {
        let real = child(&*self.locate(link.0)?, &link.1)?;
        let (kind, file) = match (real.stat()?, private) {
            (meta, _) if !meta.is_file() => return self.look_up(link),
            (meta, Private::Copy) => (NodeKind::IndexFile(Stamp::of(&meta)), Arc::new(real)),
            (_, Private::Scratch) => (NodeKind::Scratch, self.blank.clone()),
        };
        let meta = file.stat()?;
        let node = Node { links: vec![link.clone()], ..Node::new(Some(file), &meta, kind) };
        Ok((self.table.write().insert(None, node), meta))
    }

    /// Counts one more reference by the kernel.
    pub fn remember(&self, id: INodeNo) -> io::Result<()> {
        self.table.write().nodes.get_mut(&id).ok_or(io::ErrorKind::NotFound)?.lookups += 1;
        Ok(())
    }

    /// A node for a file that has no name on disk.
    pub fn adopt(&self, file: File, retired: bool) -> io::Result<(INodeNo, Meta)> {
        let meta = file.stat()?;
        let kind = if retired { NodeKind::Retired } else { NodeKind::Ordinary };
        let mut table = self.table.write();
        let real = (meta.dev() == self.device).then(|| meta.ino());
        let id = table.insert(real, Node::new(Some(file.into()), &meta, kind));
        table.by_key.insert(meta.id(), id);
        Ok((id, meta))
    }

    pub fn forget(&self, id: INodeNo, lookups: u64) {
        let mut table = self.table.write();
        let Some(node) = table.nodes.get_mut(&id).filter(|_| id != INodeNo::ROOT) else { return };
        node.lookups = node.lookups.saturating_sub(lookups);
        if node.lookups > 0 {
            return;
        }
        let Some(node) = table.nodes.remove(&id) else { return };
        for link in node.links.iter().filter(|link| table.by_link.get(link) == Some(&id)).collect::<Vec<_>>() {
            table.by_link.remove(link);
        }
        if table.by_key.get(&node.key) == Some(&id) {
            table.by_key.remove(&node.key);
        }
        // Closing the last descriptor of a removed file frees its blocks, which can take a while.
        drop(table);
        drop(node);
    }

    /// Runs `remove`, which takes the name `link` away.
    pub fn unlink(&self, link: &Link, remove: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        let mut table = self.table.write();
        let victim = table.victim(link)?;
        remove()?;
        table.detach(link, victim);
        Ok(())
    }

    /// Runs `rename`, which moves `from` to `to`, or swaps the two.
    pub fn rename(
        &self,
        from: &Link,
        to: &Link,
        swap: bool,
        rename: impl FnOnce() -> io::Result<()>,
    ) -> io::Result<()> {
        let mut table = self.table.write();
        let victim = if swap { None } else { table.victim(to)? };
        rename()?;
        let (moved, displaced) = (table.detach(from, None), table.detach(to, victim));
        moved.inspect(|id| table.attach(*id, to));
        displaced.filter(|_| swap).inspect(|id| table.attach(*id, from));
        Ok(())
    }
}

impl Table {
    fn locate(&self, id: INodeNo) -> io::Result<Arc<File>> {
        let (mut names, mut at) = (Vec::new(), id);
        let start = loop {
            let node = self.nodes.get(&at).ok_or_else(|| errno(libc::ESTALE))?;
            // The kernel may have forgotten the directory of one of a file's hard links.
            match (&node.held, node.links.iter().rfind(|(parent, _)| self.nodes.contains_key(parent))) {
                (Some(file), _) => break file.clone(),
                (None, Some((parent, name))) => {
                    names.push(name);
                    at = *parent;
                }
                (None, None) => return Err(errno(libc::ESTALE)),
            }
        };
        names.into_iter().rev().try_fold(start, |dir, name| child(&dir, name).map(Arc::new))
    }

    fn index_place(&self, (parent, name): &Link) -> Option<IndexPlace> {
        let part = Part::named(name)?;
        let (palace, directory) = self.nodes.get(parent)?.links.last()?;
        Some((*palace, segment_named(directory)?, part))
    }

    fn insert(&mut self, real: Option<u64>, node: Node) -> INodeNo {
        let mut id = INodeNo(real.unwrap_or(0));
        while id.0 == 0 || self.nodes.contains_key(&id) {
            self.invented += 1;
            id = INodeNo(crate::mount::sql_worker::child::INVENTED_INODES | self.invented);
        }
        self.nodes.insert(id, node);
        id
    }

    /// Gives a name to a node. The node that had it keeps it as its way to whatever is there now.
    fn attach(&mut self, id: INodeNo, link: &Link) {
        if self.by_link.get(link) != Some(&id) {
            self.by_link.insert(link.clone(), id);
        }
        if let Some(node) = self.nodes.get_mut(&id).filter(|node| node.links.last() != Some(link)) {
            node.links.retain(|other| other != link);
            node.links.push(link.clone());
            node.held.take_if(|_| node.kind == NodeKind::Ordinary);
        }
    }

    /// The file that is about to lose a name. It may still be open, or have names that the kernel has not asked for.
    fn victim(&self, link: &Link) -> io::Result<Option<File>> {
        if_found(self.locate(link.0).and_then(|dir| child(&dir, &link.1)))
    }

    fn detach(&mut self, link: &Link, victim: Option<File>) -> Option<INodeNo> {
        let id = self.by_link.remove(link)?;
        let node = self.nodes.get_mut(&id)?;
        node.links.retain(|other| other != link);
        if node.links.is_empty() && node.held.is_none() {
            node.held = victim.map(Arc::new);
        }
        Some(id)
    }
}
