//! The guard as a mount runs it: with SQL workers, and under the directory that it covers.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use super::attachment::Attachment;
use super::sql_worker::{SqlWorker, is_worker};
use crate::daemon::host::{self, System};
use crate::daemon::state::{DaemonState, Setup};
use crate::guard::{Base, Caller};

#[derive(derive_more::Deref)]
pub struct Mount {
    #[deref]
    pub state: Arc<DaemonState>,
    pub covered: Arc<File>,
    pub attachment: Arc<Attachment>,
}

impl Mount {
    pub fn new(covered: File, setup: Setup) -> anyhow::Result<Self> {
        let (covered, attachment) = (Arc::new(covered), Arc::new(Attachment::default()));
        let own = attachment.clone();
        let worker = move |dir: &Path| Box::new(SqlWorker::new(dir, own.clone())) as _;
        let state = DaemonState::new(Base::Covered(covered.clone()), System { worker, is_worker }, setup)?;
        Ok(Self { state, covered, attachment })
    }
}

pub fn caller(thread: u32) -> Caller {
    host::caller(thread, is_worker)
}
