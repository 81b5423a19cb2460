//! A replica's key, and the encryption of its objects. All of it is age's.
//!
//! The key's public half is never stored or sent. So only who has the key can make an object that it opens.

use std::io::{Read, Write};

use age::secrecy::{ExposeSecret, SecretString};
use age::{pq, scrypt};
use anyhow::{Context, anyhow, bail, ensure};
use serde::{Deserialize, Serialize};

use crate::store::TooNew;

/// The version of a replica's objects, and of the settings that lead to one.
pub const FORMAT: u32 = 1;
/// scrypt then takes 256 MiB, and about a second.
const WORK: u8 = 18;

/// The object at the top of a replica: its format, and its key under the passphrase.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Label {
    palacefs_replica: u32,
    #[serde(with = "const_hex::serde::no_prefix")]
    key: Vec<u8>,
    /// The hash of `key`, which tells a damaged label from a wrong passphrase.
    id: String,
}

impl Label {
    pub fn generate(passphrase: &SecretString) -> anyhow::Result<(Self, Key)> {
        let (key, mut recipient) = (Key(pq::Identity::generate()), scrypt::Recipient::new(passphrase.clone()));
        recipient.set_work_factor(WORK);
        let locked = age::encrypt(&recipient, key.expose().as_bytes())?;
        Ok((Self { palacefs_replica: FORMAT, id: blake3::hash(&locked).to_string(), key: locked }, key))
    }

    /// `None` if it is damaged.
    pub fn parse(bytes: &[u8]) -> Result<Option<Self>, TooNew> {
        let Ok(value) = serde_json::from_slice::<serde_json::Value>(bytes) else { return Ok(None) };
        require_known(&value["palacefs_replica"], "the replica")?;
        let is_whole = |label: &Self| label.palacefs_replica > 0 && blake3::hash(&label.key).to_string() == label.id;
        Ok(serde_json::from_value(value).ok().filter(is_whole))
    }

    pub fn id(&self) -> &str {
        &self.id
    }

    pub fn unlock(&self, passphrase: &SecretString) -> anyhow::Result<Key> {
        let mut identity = scrypt::Identity::new(passphrase.clone());
        identity.set_max_work_factor(WORK);
        match age::decrypt(&identity, &self.key) {
            Ok(text) => Key::parse(str::from_utf8(&text)?),
            Err(age::DecryptError::DecryptionFailed | age::DecryptError::KeyDecryptionFailed) => {
                bail!("the passphrase is wrong")
            }
            Err(_) => bail!("its key is not one that palacefs has written"),
        }
    }
}

pub fn require_known(format: &serde_json::Value, what: &str) -> Result<(), TooNew> {
    let found = format.as_u64().map_or(0, |found| found.try_into().unwrap_or(u32::MAX));
    if found > FORMAT { Err(TooNew { what: what.into(), found, known: FORMAT }) } else { Ok(()) }
}

pub struct Key(pq::Identity);

impl Key {
    pub fn parse(text: &str) -> anyhow::Result<Self> {
        text.parse().map(Self).map_err(|_| anyhow!("the replica's key is damaged"))
    }

    pub fn expose(&self) -> String {
        self.0.to_string().expose_secret().to_owned()
    }

    /// Gives the hashes that name parts, and from which the store can tell nothing.
    pub fn hasher(&self) -> impl Fn(&[u8]) -> String + use<> {
        let key = blake3::derive_key("palacefs replica 1 part", self.expose().as_bytes());
        move |bytes| blake3::keyed_hash(&key, bytes).to_hex()[..32].to_owned()
    }

    /// The object `name` with these contents. Its name is in it, so that it passes for no other.
    pub fn seal(&self, name: &str, contents: &[&[u8]]) -> anyhow::Result<Vec<u8>> {
        let encryptor = age::Encryptor::with_recipients(std::iter::once(&self.0.to_public() as _))?;
        let sealed = Vec::with_capacity(contents.iter().map(|bytes| bytes.len()).sum::<usize>() + (16 << 10));
        let mut out = zstd::Encoder::new(encryptor.wrap_output(sealed)?, 1)?;
        writeln!(out, "{name}")?;
        contents.iter().try_for_each(|bytes| out.write_all(bytes))?;
        Ok(out.finish()?.finish()?)
    }

    /// The contents of the object `name`, which have at most `limit` bytes. An error says what is wrong with it.
    pub fn open(&self, name: &str, sealed: &[u8], limit: u64) -> anyhow::Result<Vec<u8>> {
        let read = || {
            let (packed, mut contents) = (age::decrypt(&self.0, sealed).ok()?, Vec::new());
            let mut decoder = zstd::Decoder::with_buffer(&packed[..]).ok()?;
            decoder.window_log_max(23).ok()?;
            decoder.take(limit + 1).read_to_end(&mut contents).ok().map(|_| contents)
        };
        let mut contents = read().context("is cut short or altered")?;
        ensure!(contents.len() as u64 <= limit, "is too large");
        let line = format!("{name}\n");
        ensure!(contents.starts_with(line.as_bytes()), "has been swapped with another object");
        contents.drain(..line.len());
        Ok(contents)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_object_opens_only_whole_under_its_own_name_and_key() {
        let (key, other) = (Key(pq::Identity::generate()), Key(pq::Identity::generate()));
        let sealed = key.seal("a", &[b"one ", b"two"]).unwrap();
        assert_eq!(key.open("a", &sealed, 100).unwrap(), b"one two");
        let problem = |key: &Key, name, sealed: &[u8]| key.open(name, sealed, 100).unwrap_err().to_string();
        assert_eq!(problem(&key, "b", &sealed), "has been swapped with another object");
        assert_eq!(problem(&other, "a", &sealed), "is cut short or altered");
        for at in (0..sealed.len()).step_by(37) {
            let mut altered = sealed.clone();
            altered[at] ^= 1;
            assert_eq!(problem(&key, "a", &altered), "is cut short or altered");
            assert_eq!(problem(&key, "a", &sealed[..at]), "is cut short or altered");
        }
    }

    #[test]
    fn a_small_object_that_expands_without_end_is_refused() {
        let key = Key(pq::Identity::generate());
        let sealed = key.seal("a", &[&[0; 1 << 20][..]; 64]).unwrap();
        assert!(sealed.len() < 1 << 14);
        assert_eq!(key.open("a", &sealed, 1 << 20).unwrap_err().to_string(), "is too large");
    }
}
