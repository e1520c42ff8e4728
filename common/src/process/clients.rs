//! Bounds the connections of a server, without letting idle clients lock out working ones.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

/// The open connections of one listening socket. Dropping this closes them all.
pub struct Clients {
    limit: usize,
    open: Vec<(Activity, AbortOnDropHandle<()>)>,
}

impl Clients {
    /// Makes room for `limit` connections.
    pub fn new(limit: usize) -> Self {
        Self { limit, open: Vec::new() }
    }

    /// Runs `serve` for a connection that was just accepted. At the limit, another connection is closed first.
    pub async fn admit<F>(&mut self, serve: impl FnOnce(Activity) -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        self.open.retain(|(_, task)| !task.is_finished());
        if self.open.len() >= self.limit {
            let usages: Vec<Usage> = self.open.iter().map(|(activity, _)| *activity.0.lock()).collect();
            if let Some(index) = next_to_close(&usages) {
                let (_, task) = self.open.remove(index);
                task.abort();
            }
        }
        let activity = Activity(Arc::new(Mutex::new(Usage { running: 0, has_asked: false, since: Instant::now() })));
        let task = tokio::spawn(serve(activity.clone()));
        self.open.push((activity, AbortOnDropHandle::new(task)));
        // Otherwise a burst of connections could push this one out before its request has been read.
        tokio::task::yield_now().await;
    }
}

/// Lets a server report the requests of one connection.
#[derive(Clone)]
pub struct Activity(Arc<Mutex<Usage>>);

impl Activity {
    /// Counts the client as working until the guard is dropped.
    ///
    /// Call it once a request has arrived whole, so that a client that sends half of one stays idle.
    pub fn begin_request(&self) -> RequestGuard {
        let mut usage = self.0.lock();
        *usage = Usage { running: usage.running + 1, has_asked: true, since: Instant::now() };
        RequestGuard(self.clone())
    }
}

/// Marks a request that is being answered.
#[must_use]
pub struct RequestGuard(Activity);

impl Drop for RequestGuard {
    fn drop(&mut self) {
        let mut usage = self.0.0.lock();
        usage.running -= 1;
        usage.since = Instant::now();
    }
}

#[derive(Clone, Copy)]
struct Usage {
    /// The requests that are being answered.
    running: usize,
    /// Whether the client has ever sent a whole request.
    has_asked: bool,
    /// When the connection was accepted, or a request last began or ended.
    since: Instant,
}

/// Picks the connection that gives way to a new one.
///
/// An idle client either has not asked yet or is between two requests, as the kubelet is while it registers a driver.
/// The larger of these two groups loses its longest idle member, so that a crowd of one sort cannot push out a client of
/// the other. Only if nobody is idle does the oldest request give way.
fn next_to_close(usages: &[Usage]) -> Option<usize> {
    let all = 0..usages.len();
    let idle = all.clone().filter(|&index| usages[index].running == 0);
    let (between_requests, silent): (Vec<usize>, Vec<usize>) = idle.partition(|&index| usages[index].has_asked);
    let larger = if between_requests.len() > silent.len() { between_requests } else { silent };
    let since = |index: &usize| usages[*index].since;
    larger.into_iter().min_by_key(since).or_else(|| all.min_by_key(since))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// One letter for each client, oldest first: `s`ilent, `b`etween requests or `w`orking.
    fn closed_among(clients: &str) -> Option<usize> {
        let start = Instant::now();
        let usage = |(sort, seconds)| Usage {
            running: usize::from(sort == 'w'),
            has_asked: sort != 's',
            since: start + Duration::from_secs(seconds),
        };
        next_to_close(&clients.chars().zip(0..).map(usage).collect::<Vec<_>>())
    }

    #[test]
    fn the_longest_idle_client_of_the_larger_group_gives_way() {
        for (clients, closed) in [("ssss", 0), ("wbss", 2), ("wsbb", 2), ("wwwb", 3), ("wwbs", 3), ("wwww", 0)] {
            assert_eq!(closed_among(clients), Some(closed), "{clients}");
        }
    }
}
