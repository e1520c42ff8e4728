//! Decides when an API request may leave.

use std::{collections::HashMap, sync::Arc, time::Duration};

use anyhow::ensure;
use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, sleep, sleep_until},
};

use super::{
    access::Permission,
    share::{self, Admission, Share},
};
use crate::cluster::token_bucket::TokenBucket;

const MAX_IN_FLIGHT: u32 = 2 * share::MAX_IN_FLIGHT;

/// A fixed rate of API requests.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rate {
    interval: Duration,
    burst: u32,
}

impl Rate {
    /// Reads the two flags as client-go does: a negative rate is none, and zero is its default of five.
    pub fn from_flags(per_second: f64, burst: i32) -> anyhow::Result<Option<Self>> {
        if per_second < 0. {
            return Ok(None);
        }
        ensure!(burst > 0 || per_second == 0., "the API burst must be positive when a rate is set, not {burst}");
        let per_second = if per_second == 0. { 5. } else { per_second.max(1e-6) };
        let burst = u32::try_from(burst).ok().filter(|burst| *burst > 0).unwrap_or(10);
        Ok(Some(Self { interval: Duration::from_secs_f64(1. / per_second), burst }))
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Priority {
    Normal,
    /// For Events. They take only the tokens that no normal request waits for, and leave most of the burst.
    Background,
}

pub struct RateLimiter {
    rate: Option<Rate>,
    /// The request that has waited longest for a token holds this lock.
    tokens: tokio::sync::Mutex<TokenBucket>,
    /// By API group and name.
    shares: Mutex<HashMap<(String, String, Priority), Arc<Share>>>,
    in_flight: Mutex<u32>,
    request_ended: Notify,
}

/// Counts as one request in flight until it is dropped.
pub struct Permit<'a> {
    limiter: &'a RateLimiter,
    share: &'a Share,
}

impl RateLimiter {
    pub fn new(rate: Option<Rate>) -> Self {
        Self {
            rate,
            tokens: TokenBucket::full(Instant::now()).into(),
            shares: Mutex::default(),
            in_flight: Mutex::default(),
            request_ended: Notify::new(),
        }
    }

    /// Lists and watches have shares of their own. They get 429 while the API server cannot fill its cache of the kind,
    /// which does not hinder a read or a write of one object.
    pub fn share(&self, permission: &Permission, priority: Priority) -> Arc<Share> {
        let name = match permission.verb {
            "list" => format!("lists of {}", permission.plural()),
            "watch" => format!("watches of {}", permission.plural()),
            _ => permission.plural().into(),
        };
        let mut shares = self.shares.lock();
        let entry = shares.entry((permission.group.clone(), name, priority));
        entry.or_insert_with_key(|(_, name, _)| Arc::new(Share::new(name.clone()))).clone()
    }

    pub async fn admit<'a>(&'a self, share: &'a Share, priority: Priority, is_retry: bool) -> Permit<'a> {
        let _head_of_retries = if is_retry { Some(share.retry_line.lock().await) } else { None };
        let _head_of_line = share.line.lock().await;
        self.until_room(share).await;
        self.take_token(priority).await;
        // A pause may have begun during the wait for the token.
        self.until_room(share).await;
        *self.in_flight.lock() += 1;
        share.take_place();
        Permit { limiter: self, share }
    }

    async fn until_room(&self, share: &Share) {
        loop {
            let request_ended = self.request_ended.notified();
            let free = MAX_IN_FLIGHT.saturating_sub(*self.in_flight.lock());
            match share.admission(free) {
                Admission::Now => return,
                Admission::NotBefore(later) => sleep_until(later).await,
                Admission::AfterAnotherRequest => request_ended.await,
            }
        }
    }

    async fn take_token(&self, priority: Priority) {
        let Some(Rate { interval, burst }) = self.rate else { return };
        if priority == Priority::Normal {
            let mut tokens = self.tokens.lock().await;
            while let Err(wait) = tokens.take(interval, burst, Instant::now()) {
                sleep(wait).await;
            }
            return;
        }
        loop {
            // It waits without the lock, so that a normal request which comes meanwhile goes first.
            let taken = self.tokens.lock().await.take(interval, burst / 8 + 1, Instant::now());
            let Err(wait) = taken else { return };
            sleep(wait).await;
        }
    }
}

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        *self.limiter.in_flight.lock() -= 1;
        self.share.free_place();
        self.limiter.request_ended.notify_waiters();
    }
}

#[cfg(test)]
mod tests {
    use futures_util::{FutureExt, future::join_all};
    use tokio::task::unconstrained;

    use super::{Priority::*, *};

    fn share_of(limiter: &RateLimiter, verb: &'static str, resource: &str, priority: Priority) -> Arc<Share> {
        limiter.share(&Permission { verb, group: String::new(), resource: resource.into() }, priority)
    }

    async fn admission_millis(limiter: &RateLimiter, requests: &[Priority]) -> Vec<u128> {
        let start = Instant::now();
        let admit = async |priority: &Priority| {
            drop(limiter.admit(&share_of(limiter, "get", "pods", *priority), *priority, false).await);
            start.elapsed().as_millis()
        };
        join_all(requests.iter().map(admit)).await
    }

    fn admit_all<'a>(limiter: &'a RateLimiter, share: &'a Share) -> Vec<Permit<'a>> {
        std::iter::from_fn(|| unconstrained(limiter.admit(share, Normal, false)).now_or_never()).collect()
    }

    #[tokio::test(start_paused = true)]
    async fn a_burst_leaves_at_once_and_the_rest_at_the_rate() {
        let limiter = RateLimiter::new(Rate::from_flags(5., 2).unwrap());
        assert_eq!(admission_millis(&limiter, &[Normal; 4]).await, [0, 0, 200, 400]);
        tokio::time::sleep(Duration::from_mins(1)).await;
        assert_eq!(admission_millis(&limiter, &[Normal; 3]).await, [0, 0, 200], "idle time earns one burst, no more");
    }

    #[tokio::test(start_paused = true)]
    async fn background_requests_take_what_is_left() {
        let limiter = RateLimiter::new(Rate::from_flags(10., 1).unwrap());
        assert_eq!(admission_millis(&limiter, &[Normal, Background, Normal, Normal]).await, [0, 300, 100, 200]);

        let limiter = RateLimiter::new(Rate::from_flags(10., 8).unwrap());
        let requests = [&[Background; 3][..], &[Normal; 6]].concat();
        assert_eq!(admission_millis(&limiter, &requests).await, [0, 0, 700, 0, 0, 0, 0, 0, 0]);
    }

    #[tokio::test(start_paused = true)]
    async fn each_resource_that_hangs_leaves_half_of_the_free_places() {
        let limiter = RateLimiter::new(None);
        let shares = ["a", "b", "c", "d", "e", "f", "g"].map(|resource| share_of(&limiter, "get", resource, Normal));
        let permits = shares.each_ref().map(|share| admit_all(&limiter, share));
        assert_eq!(permits.each_ref().map(Vec::len), [16, 8, 4, 2, 1, 1, 0]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_429_pauses_its_resource_and_halves_its_share_and_no_other() {
        let limiter = RateLimiter::new(None);
        let pods = share_of(&limiter, "patch", "pods/status", Normal);
        pods.slow_down(Duration::from_secs(3));
        pods.slow_down(Duration::from_secs(1));
        for (verb, resource) in [("get", "secrets"), ("list", "pods")] {
            assert_eq!(admit_all(&limiter, &share_of(&limiter, verb, resource, Normal)).len(), 16);
        }
        assert_eq!(admission_millis(&limiter, &[Normal]).await, [3000]);
        assert_eq!(admit_all(&limiter, &pods).len(), 8);
    }

    #[tokio::test(start_paused = true)]
    async fn a_429_for_a_background_request_pauses_only_those() {
        let limiter = RateLimiter::new(None);
        share_of(&limiter, "get", "pods", Background).slow_down(Duration::from_secs(3));
        assert_eq!(admission_millis(&limiter, &[Background, Normal]).await, [3000, 0]);
    }

    #[test]
    fn flags_are_read_as_client_go_reads_them() {
        assert_eq!(Rate::from_flags(-1., -1).unwrap(), None);
        assert_eq!(Rate::from_flags(0., 0).unwrap(), Rate::from_flags(5., 10).unwrap());
        assert!(Rate::from_flags(5., 0).is_err());
    }
}
