//! Where a replica is, and the variables that it takes to reach it.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, anyhow, bail, ensure};
use object_store::aws::AmazonS3ConfigKey;
use serde::{Deserialize, Serialize};
use url::Url;

use crate::os::disk;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, derive_more::Display)]
#[serde(rename_all = "lowercase")]
pub enum Address {
    #[display("{}", _0.display())]
    Directory(PathBuf),
    #[display("s3://{bucket}/{prefix}")]
    S3 { bucket: String, prefix: String },
}

impl Address {
    /// No error repeats the text, which may have a password in it.
    pub fn parse(text: &str) -> anyhow::Result<Self> {
        ensure!(!text.trim().is_empty() && text.len() <= 900, "a replica's URL must have 1 to 900 characters");
        // One letter is a drive.
        let scheme = text.split('/').next().and_then(|first| first.split_once(':')).filter(|(name, _)| name.len() > 1);
        let Some((scheme, _)) = scheme else { return Self::directory(crate::mempalace::expand(text.as_ref())) };
        let url = Url::parse(text).context("the replica's URL cannot be read")?;
        ensure!(
            url.username().is_empty() && url.password().is_none(),
            "a replica's URL takes no name or password; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        );
        ensure!(url.query().or(url.fragment()).is_none(), "in a replica's URL, write ? as %3F and # as %23");
        match url.scheme() {
            "file" => Self::directory(url.to_file_path().map_err(|()| anyhow!("a file URL starts with file:///"))?),
            "s3" => {
                let is_plain = |name: &&str| name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
                let bucket = url.host_str().filter(|name| !name.is_empty() && url.port().is_none()).filter(is_plain);
                let bucket = bucket.context("write s3://BUCKET/PATH, and give the server in AWS_ENDPOINT_URL")?;
                let prefix = object_store::path::Path::from_url_path(url.path());
                Ok(Self::S3 { bucket: bucket.into(), prefix: prefix.context("the URL's path is not valid")?.into() })
            }
            _ => bail!("{scheme}: is no kind of replica; give a directory, file:///PATH or s3://BUCKET/PATH"),
        }
    }

    fn directory(path: PathBuf) -> anyhow::Result<Self> {
        let path = disk::real_path(&path).with_context(|| format!("cannot find {}", path.display()))?;
        ensure!(path.to_str().is_some(), "the path of a replica must be UTF-8");
        Ok(Self::Directory(path))
    }
}

/// The `AWS_*` variables that object_store knows, by its names for them. Some are secret, so this has no `Debug`.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Variables(BTreeMap<String, String>);

impl Variables {
    /// Those of this process that bear on `address`.
    pub fn from_env(address: &Address) -> anyhow::Result<Self> {
        let mut variables = Self::default();
        if matches!(address, Address::Directory(_)) {
            return Ok(variables);
        }
        for (name, value) in std::env::vars_os() {
            let Some(name) = name.to_str().filter(|name| name.starts_with("AWS_")) else { continue };
            let Ok(key) = name.to_ascii_lowercase().parse::<AmazonS3ConfigKey>() else { continue };
            let value = value.to_str().with_context(|| format!("{name} is not UTF-8"))?.trim();
            if !value.is_empty() && key != AmazonS3ConfigKey::Bucket {
                require_usable(key, value).with_context(|| format!("cannot use {name}"))?;
                variables.0.insert(key.as_ref().into(), value.into());
            }
        }
        variables.require_credentials()?;
        let allows_http = variables.get(AmazonS3ConfigKey::Client(object_store::ClientConfigKey::AllowHttp));
        let allows_http =
            allows_http.is_some_and(|word| ["1", "true", "on", "yes", "y"].contains(&&*word.to_lowercase()));
        ensure!(
            allows_http || !variables.endpoint().is_some_and(|url| url.starts_with("http:")),
            "the endpoint has no TLS; set AWS_ALLOW_HTTP=true if that is meant"
        );
        Ok(variables)
    }

    pub fn all(&self) -> impl Iterator<Item = (AmazonS3ConfigKey, &str)> {
        self.0.iter().filter_map(|(key, value)| Some((key.parse().ok()?, value.as_str())))
    }

    fn get(&self, key: AmazonS3ConfigKey) -> Option<&str> {
        self.0.get(key.as_ref()).map(String::as_str)
    }

    pub fn endpoint(&self) -> Option<&str> {
        self.get(AmazonS3ConfigKey::S3Endpoint).or(self.get(AmazonS3ConfigKey::Endpoint))
    }

    pub fn are_temporary(&self) -> bool {
        self.get(AmazonS3ConfigKey::Token).is_some()
    }

    /// Without any, object_store would ask the cloud's metadata address, and on a laptop wait for it.
    pub fn require_credentials(&self) -> anyhow::Result<()> {
        use AmazonS3ConfigKey::*;
        let ways: [&[_]; 5] = [
            &[AccessKeyId, SecretAccessKey],
            &[WebIdentityTokenFile, RoleArn],
            &[ContainerCredentialsRelativeUri],
            &[ContainerCredentialsFullUri, ContainerAuthorizationTokenFile],
            &[MetadataEndpoint],
        ];
        ensure!(
            ways.iter().any(|keys| keys.iter().all(|key| self.get(*key).is_some())),
            "there are no credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        );
        Ok(())
    }

    /// A message without the secrets, which a server may have put in its answer.
    pub fn redact(&self, message: String) -> String {
        let is_secret = |key: &str| ["key", "token", "proxy"].iter().any(|word| key.contains(word));
        let secrets = self.0.iter().filter(|(key, _)| is_secret(key));
        secrets.fold(message, |message, (_, secret)| message.replace(secret, "***"))
    }
}

/// object_store panics at a value that cannot be part of a request.
fn require_usable(key: AmazonS3ConfigKey, value: &str) -> anyhow::Result<()> {
    use AmazonS3ConfigKey::*;
    match key {
        Endpoint | S3Endpoint | MetadataEndpoint | StsEndpoint => {
            let is_plain = |url: Url| {
                matches!(url.scheme(), "http" | "https") && url.password().is_none() && url.query().is_none()
            };
            let is_valid =
                value.contains("://") && value.chars().all(|c| c.is_ascii_alphanumeric() || "[]:/._-".contains(c));
            ensure!(is_valid && Url::parse(value).is_ok_and(is_plain), "it is not like https://HOST:PORT");
        }
        Region | DefaultRegion => {
            ensure!(value.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c)), "it is no region's name");
        }
        AccessKeyId | Token => {
            ensure!(value.chars().all(|c| c.is_ascii_graphic()), "it has a space or a stray character")
        }
        _ => {}
    }
    Ok(())
}
