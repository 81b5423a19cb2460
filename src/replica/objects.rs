//! The few calls that a replica makes on a store, each blocking and with a time limit.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::aws::AmazonS3Builder;
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{ClientOptions, Error, ObjectStore, ObjectStoreExt, PutMode, PutPayload, RetryConfig};
use tokio::runtime::{Builder, Runtime};

use super::address::{Address, Variables};
use crate::os::disk;
use crate::os::file::{FileId, Stat};
use crate::os::removal::{Proof, Scratch, remove};

/// A call may take this long, and a second more for each [`SLOWEST`] bytes.
const PATIENCE: u64 = 20;
const SLOWEST: u64 = 16 << 10;
/// A branch of a terabyte would have fewer.
const MOST_OBJECTS: usize = 200_000;

/// Sizes by name.
pub type Listing = BTreeMap<String, u64>;

pub struct Objects {
    store: Box<dyn ObjectStore>,
    /// `None` only while it is dropped.
    runtime: Option<Runtime>,
    directory: Option<(PathBuf, FileId)>,
    variables: Variables,
}

impl Drop for Objects {
    /// A call on a disk that hangs is not waited for.
    fn drop(&mut self) {
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

impl Objects {
    pub fn open(address: &Address, variables: &Variables) -> anyhow::Result<Self> {
        let (store, directory): (Box<dyn ObjectStore>, _) = match address {
            Address::Directory(dir) => {
                let meta =
                    disk::if_found(dir.stat())?.context("there is no such directory; is its disk plugged in?")?;
                ensure!(meta.is_dir(), "it is not a directory");
                (Box::new(LocalFileSystem::new_with_prefix(dir)?.with_fsync(true)), Some((dir.clone(), meta.id())))
            }
            Address::S3 { bucket, prefix } => {
                variables.require_credentials()?;
                #[expect(deprecated, reason = "ring has no post-quantum key exchange; the objects have their own")]
                let _ = rustls::crypto::ring::default_provider().install_default();
                let retry = RetryConfig { max_retries: 2, retry_timeout: Duration::from_secs(5), ..Default::default() };
                let builder = AmazonS3Builder::new().with_client_options(ClientOptions::new().with_timeout_disabled());
                let builder = variables.all().fold(builder, |builder, (key, value)| builder.with_config(key, value));
                let store = builder.with_bucket_name(bucket).with_retry(retry).build();
                let store = store.map_err(|error| anyhow!(variables.redact(explain(&error))))?;
                (Box::new(PrefixStore::new(store, Path::parse(prefix)?)), None)
            }
        };
        let runtime = Some(Builder::new_current_thread().enable_all().build()?);
        Ok(Self { store, runtime, directory, variables: variables.clone() })
    }

    fn wait<T>(&self, bytes: u64, call: impl Future<Output = Result<T, Error>>) -> anyhow::Result<T> {
        let (limit, runtime) = (PATIENCE + bytes / SLOWEST, self.runtime.as_ref().context("it is closed")?);
        let outcome = runtime.block_on(async { tokio::time::timeout(Duration::from_secs(limit), call).await });
        let outcome = outcome.map_err(|_| anyhow!("the store has not answered within {limit} seconds"))?;
        outcome.map_err(|error| anyhow!(self.variables.redact(explain(&error))))
    }

    /// `None` if there is no such object. Of one that is longer than `limit`, a little more than that is read.
    pub fn get(&self, name: &str, limit: u64) -> anyhow::Result<Option<Vec<u8>>> {
        let name = Path::from(name);
        let found = self.wait(0, async {
            match self.store.get(&name).await {
                Err(error @ Error::NotFound { .. }) if !error.to_string().contains("NoSuchBucket") => Ok(None),
                found => found.map(Some),
            }
        });
        let Some(found) = found? else { return Ok(None) };
        self.wait(found.meta.size.min(limit), async {
            let (mut chunks, mut bytes) = (found.into_stream(), Vec::new());
            while bytes.len() as u64 <= limit
                && let Some(chunk) = chunks.try_next().await?
            {
                bytes.extend_from_slice(&chunk);
            }
            Ok(Some(bytes))
        })
    }

    /// The store would make a missing directory again, on the disk that an unplugged one was mounted on.
    fn require_present(&self) -> anyhow::Result<()> {
        let is_present = |(dir, id): &(PathBuf, FileId)| dir.stat().is_ok_and(|meta| meta.id() == *id);
        ensure!(self.directory.as_ref().is_none_or(is_present), "the directory has gone; is its disk plugged in?");
        Ok(())
    }

    pub fn put(&self, name: &str, bytes: Vec<u8>) -> anyhow::Result<()> {
        self.require_present()?;
        self.wait(bytes.len() as u64, self.store.put(&name.into(), bytes.into())).map(drop)
    }

    /// Writes an object unless it exists. Returns whether it has.
    pub fn create(&self, name: &str, bytes: Vec<u8>) -> anyhow::Result<bool> {
        self.require_present()?;
        let (name, payload) = (Path::from(name), PutPayload::from(bytes));
        self.wait(payload.content_length() as u64, async {
            match self.store.put_opts(&name, payload.clone(), PutMode::Create.into()).await {
                Err(Error::AlreadyExists { .. }) => Ok(false),
                Err(error) if has_no_hard_links(&error) => match self.store.head(&name).await {
                    Err(Error::NotFound { .. }) => self.store.put(&name, payload).await.map(|_| true),
                    found => found.map(|_| false),
                },
                outcome => outcome.map(|_| true),
            }
        })
    }

    /// The objects and directories at the top.
    pub fn top(&self) -> anyhow::Result<Vec<String>> {
        let found = self.wait(0, self.store.list_with_delimiter(None))?;
        Ok(found.objects.into_iter().map(|meta| meta.location).chain(found.common_prefixes).map(String::from).collect())
    }

    /// The objects below `dir`, by their whole names.
    pub fn list(&self, dir: &str) -> anyhow::Result<Listing> {
        let (mut found, mut listing) = (self.store.list(Some(&dir.into())), Listing::new());
        while let Some(meta) = self.wait(0, found.try_next())? {
            listing.insert(meta.location.into(), meta.size);
            ensure!(listing.len() <= MOST_OBJECTS, "it has more than {MOST_OBJECTS} objects");
        }
        self.require_present().map(|()| listing)
    }

    pub fn delete(&self, names: &[String], _: &impl Proof) -> anyhow::Result<()> {
        for names in names.chunks(200) {
            let paths: Vec<_> = names.iter().map(|name| Ok(Path::parse(name)?)).collect();
            let outcomes = self.store.delete_stream(stream::iter(paths).boxed());
            let failures = outcomes.filter(|one| std::future::ready(!matches!(one, Err(Error::NotFound { .. }))));
            self.wait(0, failures.try_collect::<Vec<_>>())?;
        }
        Ok(())
    }

    /// Removes what killed writes have left in a directory, where no listing shows it, if its object `is_past`.
    pub fn clear_drafts(&self, dir: &str, is_past: impl Fn(&str) -> bool) -> io::Result<()> {
        let Some(path) = self.directory.as_ref().map(|(top, _)| top.join(dir)) else { return Ok(()) };
        let is_draft = |name: &&String| name.split_once('#').is_some_and(|(name, _)| is_past(&format!("{dir}/{name}")));
        disk::names(&path)?.iter().filter(is_draft).try_for_each(|name| remove(&path.join(name), &Scratch))
    }
}

/// A conditional write to a directory is a hard link, which FAT and exFAT refuse.
fn has_no_hard_links(error: &Error) -> bool {
    let kinds = anyhow::Chain::new(error).filter_map(|cause| cause.downcast_ref().map(io::Error::kind));
    matches!(error, Error::Generic { store: "LocalFileSystem", .. })
        && matches!(kinds.last(), Some(io::ErrorKind::PermissionDenied | io::ErrorKind::Unsupported))
}

/// The cause alone. The whole error has the request in it, and the server's XML.
fn explain(error: &Error) -> String {
    let (whole, cause) = (error.to_string(), anyhow::Chain::new(error).last().map(ToString::to_string));
    let element = |name: &str| Some(whole.split_once(&format!("<{name}>"))?.1.split_once('<')?.0);
    let is_denied = ["403 Forbidden", "401 Unauthorized"].iter().any(|status| whole.contains(status));
    match element("Code") {
        Some("NoSuchBucket") => "there is no such bucket; make it first".into(),
        code if is_denied => {
            format!(
                "access is denied ({}); check the credentials and what they may do",
                code.unwrap_or("no reason given")
            )
        }
        Some(code) => format!("the store answers {code}: {:.200}", element("Message").unwrap_or_default()),
        None if whole.contains("error sending request") => {
            format!("the store cannot be reached: {:.300}", cause.unwrap_or_default())
        }
        None => format!("{:.300}", cause.unwrap_or_default()),
    }
}
