//! A bearer token in a file that may be replaced. kube would notice that only after a minute.

use std::{sync::Arc, time::Duration};

use anyhow::Context;
use http::HeaderValue;
use parking_lot::Mutex;
use tokio::time::Instant;

const REREAD_AFTER: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub struct TokenFile {
    path: Arc<str>,
    last: Arc<Mutex<(Instant, HeaderValue)>>,
}

impl TokenFile {
    pub fn open(path: &str) -> anyhow::Result<Self> {
        let header = read(path).with_context(|| format!("cannot read the token in {path}"))?;
        Ok(Self { path: path.into(), last: Arc::new(Mutex::new((Instant::now(), header))) })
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

fn read(path: &str) -> anyhow::Result<HeaderValue> {
    let token = std::fs::read_to_string(path)?;
    anyhow::ensure!(!token.trim().is_empty(), "it is empty");
    let mut header = HeaderValue::try_from(format!("Bearer {}", token.trim()))?;
    header.set_sensitive(true);
    Ok(header)
}
