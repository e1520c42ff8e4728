//! Waiting for an outcome. The deadline is generous, because speed is not what a scenario shows.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};

pub(crate) const DEADLINE: Duration = Duration::from_secs(90);
const INTERVAL: Duration = Duration::from_millis(50);

/// Asks until `probe` finds something.
pub async fn find<T>(what: &str, mut probe: impl AsyncFnMut() -> Result<Option<T>>) -> Result<T> {
    let started = Instant::now();
    loop {
        if let Some(found) = probe().await? {
            return Ok(found);
        }
        ensure!(started.elapsed() < DEADLINE, "gave up waiting for {what}");
        tokio::time::sleep(INTERVAL.max(started.elapsed() / 20)).await;
    }
}

pub async fn until(what: &str, mut holds: impl FnMut() -> bool) -> Result<()> {
    find(what, async || Ok(holds().then_some(()))).await
}

/// Runs `make` for each number below `count`, several at a time.
pub async fn many<T>(count: usize, make: impl AsyncFn(usize) -> Result<T>) -> Result<Vec<T>> {
    stream::iter(0..count).map(|number| make(number)).buffered(16).try_collect().await
}
