//! A bearer token in a file that may be replaced.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::Context;
use http::HeaderValue;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::credentials::authorization;

const REREAD_AFTER: Duration = Duration::from_millis(500);

pub struct TokenFile {
    path: PathBuf,
    last: Mutex<(Instant, HeaderValue)>,
}

impl TokenFile {
    pub fn open(path: PathBuf) -> anyhow::Result<Self> {
        let header = read(&path).with_context(|| format!("cannot read the token in {}", path.display()))?;
        Ok(Self { path, last: Mutex::new((Instant::now(), header)) })
    }

    /// A file that is being replaced may be missing or empty for a moment; the last token then stands.
    pub fn header(&self) -> HeaderValue {
        let mut last = self.last.lock();
        if last.0.elapsed() >= REREAD_AFTER
            && let Ok(header) = read(&self.path)
        {
            *last = (Instant::now(), header);
        }
        last.1.clone()
    }
}

fn read(path: &Path) -> anyhow::Result<HeaderValue> {
    authorization("Bearer", &std::fs::read_to_string(path)?)
}
