//! A database as bytes, for when SQLite's locks cannot be taken or SQLite cannot read the file.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;
use std::time::Duration;

use super::{Error, SIDECARS};
use crate::os::disk::{self, Access, Stamp, if_found, with_suffix};
use crate::os::file::{FileAt, whole};
use crate::os::removal::{Proof, Scratch, remove};
use crate::os::{crash, locks, retry};

/// The database, its journal and its write-ahead log.
const PARTS: [&str; 3] = ["", SIDECARS[0], SIDECARS[1]];
const HEADER_LEN: usize = 100;

/// Its bytes have just been compared with a copy's.
struct Kept;
impl Proof for Kept {}

fn digest(file: Option<&File>) -> io::Result<blake3::Hash> {
    let mut sum = blake3::Hasher::new();
    if let Some(file) = file {
        sum.update_reader(whole(file)?)?;
    }
    Ok(sum.finalize())
}

fn digest_at(path: &Path) -> io::Result<blake3::Hash> {
    digest(if_found(File::open(path))?.as_ref())
}

/// Copies a database with its journal and its log, as they all were at one moment, without a lock.
pub fn copy(from: &Path, to: &Path, access: Access) -> io::Result<()> {
    let stamps = || PARTS.iter().map(|part| Stamp::at(&with_suffix(from, part))).collect::<io::Result<Vec<_>>>();
    let attempt = || {
        let before = stamps()?;
        for (from, to) in PARTS.map(|part| (with_suffix(from, part), with_suffix(to, part))) {
            match if_found(File::open(from))? {
                Some(file) => drop(io::copy(&mut whole(&file)?, &mut access.create(&to)?)?),
                None => remove(&to, &Scratch)?,
            }
        }
        // Two writes within one tick of the clock leave the same stamp.
        let is_same =
            |part: &&str| io::Result::Ok(digest_at(&with_suffix(from, part))? == digest_at(&with_suffix(to, part))?);
        io::Result::Ok(PARTS.iter().map(is_same).collect::<io::Result<Vec<_>>>()? == [true; 3] && stamps()? == before)
    };
    let mut outcome = Ok(false);
    retry(&[10, 30, 100, 300, 1000], || {
        outcome = attempt();
        !matches!(outcome, Ok(false))
    });
    if outcome? { Ok(()) } else { Err(io::Error::other("it keeps changing")) }
}

/// Gives a [`copy`] the header that Chroma's databases have, with no page count, so that SQLite goes by the file's length.
pub fn renew_header(copy: &Path) -> io::Result<()> {
    let (mut header, version) = ([0; HEADER_LEN], 1 + u8::from(with_suffix(copy, PARTS[2]).try_exists()?));
    header[..16].copy_from_slice(b"SQLite format 3\0");
    // Pages of 4 KiB, the journal mode, no reserved bytes, and three numbers that SQLite fixes.
    header[16..24].copy_from_slice(&[0x10, 0, version, version, 0, 64, 32, 32]);
    // The schema's format, and UTF-8.
    (header[47], header[59]) = (4, 1);
    disk::options().write(true).open(copy)?.write_all_at(&header, 0)
}

pub fn sync_copy(copy: &Path) -> io::Result<()> {
    for part in PARTS {
        if_found(disk::sync(&with_suffix(copy, part)))?;
    }
    disk::sync_parent(copy)
}

pub fn remove_copy(copy: &Path) -> io::Result<()> {
    PARTS.iter().try_for_each(|part| remove(&with_suffix(copy, part), &Scratch))
}

/// Gives `database` the bytes of `new`, provided that `kept` is a [`copy`] of it as it is. It stays the same file, so
/// programs that have it open go on with the new contents. Until the end it has no header, so a crash leaves it corrupt.
pub fn overwrite(database: &Path, kept: &Path, new: &Path, timeout: Duration) -> Result<(), Error> {
    let failed = |error: io::Error| {
        if error.kind() == io::ErrorKind::StorageFull { Error::Full } else { Error::Failed(error.to_string()) }
    };
    let (pauses, mut locked) = (vec![10; timeout.as_millis() as usize / 10], Ok(None));
    retry(&pauses, || {
        locked = locks::lock_database(database);
        !matches!(locked, Ok(None))
    });
    let mut file = locked.map_err(failed)?.ok_or(Error::Locked)?;
    let is_kept = |part: &&str| {
        let present = if part.is_empty() { digest(Some(&file))? } else { digest_at(&with_suffix(database, part))? };
        Ok(present == digest_at(&with_suffix(kept, part))?)
    };
    if PARTS.iter().map(is_kept).collect::<io::Result<Vec<_>>>().map_err(failed)? != [true; 3] {
        return Err(Error::Locked);
    }
    let mut write = || {
        let (mut new, mut header) = (File::open(new)?, [0; HEADER_LEN]);
        new.read_exact(&mut header)?;
        // The counts of changes, by which a connection knows that its pages and its schema are outdated.
        let count = fastrand::u32(1 << 20..1 << 30).to_be_bytes();
        [24, 40, 92].into_iter().for_each(|at| header[at..at + 4].copy_from_slice(&count));
        file.write_all_at(&[0; HEADER_LEN], 0).and_then(|()| file.sync_data())?;
        SIDECARS.iter().try_for_each(|part| remove(&with_suffix(database, part), &Kept))?;
        file.seek(SeekFrom::Start(HEADER_LEN as u64))?;
        let len = io::copy(&mut new, &mut file)? + HEADER_LEN as u64;
        file.set_len(len).and_then(|()| file.sync_all()).and_then(|()| disk::sync_parent(database))?;
        crash::point("database-overwritten");
        file.write_all_at(&header, 0).and_then(|()| file.sync_data())
    };
    write().map_err(failed)
}
