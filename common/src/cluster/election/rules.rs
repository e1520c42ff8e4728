//! client-go's election rules, so that a Go and a Rust replica can contend for one Lease.

use std::time::Duration;

use anyhow::ensure;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

#[derive(Clone, Copy, Debug)]
pub struct Timing {
    pub lease: Duration,
    pub renew_deadline: Duration,
    pub retry: Duration,
}

impl Timing {
    pub fn check(self) -> anyhow::Result<()> {
        ensure!(!self.retry.is_zero(), "--leader-election-retry-period must be positive");
        ensure!(self.lease.as_secs() > 0, "--leader-election-lease-duration must be at least 1s");
        ensure!(self.lease > self.renew_deadline, "--leader-election-lease-duration must exceed the renew deadline");
        ensure!(
            self.renew_deadline > self.retry.mul_f64(1.2),
            "--leader-election-renew-deadline must exceed 1.2 times the retry period"
        );
        Ok(())
    }

    /// How long after sending a successful write we may act. It ends well before anyone else may take over.
    pub fn authority(self) -> Duration {
        let written = Duration::from_secs(self.lease.as_secs());
        (self.retry + self.renew_deadline).min(written.mul_f64(0.85))
    }

    pub fn renewal_interval(self) -> Duration {
        self.retry.min(self.authority() / 2)
    }
}

/// A Lease's `spec`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Record {
    pub holder_identity: String,
    lease_duration_seconds: i64,
    acquire_time: Option<String>,
    renew_time: Option<String>,
    lease_transitions: i32,
}

impl Record {
    /// What `identity` writes over `current`, to take or to keep the Lease.
    pub fn claim(current: Option<&Self>, identity: &str, timing: Timing, now: Timestamp) -> Self {
        let own = current.filter(|current| current.holder_identity == identity);
        Self {
            holder_identity: identity.into(),
            lease_duration_seconds: i64::try_from(timing.lease.as_secs()).unwrap_or(i64::MAX).min(i32::MAX.into()),
            acquire_time: own.map_or_else(|| Some(micro_time(now)), |own| own.acquire_time.clone()),
            renew_time: Some(micro_time(now)),
            lease_transitions: current
                .map_or(0, |current| current.lease_transitions.saturating_add(own.is_none().into())),
        }
    }

    pub fn released(&self, now: Timestamp) -> Self {
        let now = Some(micro_time(now));
        Self {
            holder_identity: String::new(),
            lease_duration_seconds: 1,
            acquire_time: now.clone(),
            renew_time: now,
            ..*self
        }
    }
}

fn micro_time(time: Timestamp) -> String {
    format!("{time:.6}")
}

/// Judges expiry by our own clock alone: the times in a Lease come from a clock that may be wrong.
#[derive(Default)]
pub struct Observer(Option<(Record, Instant)>);

impl Observer {
    /// The moment from which `identity` may overwrite `record`, if that is not yet.
    pub fn held_until(&mut self, record: &Record, identity: &str, now: Instant) -> Option<Instant> {
        self.0.take_if(|(seen, _)| seen != record);
        let (_, unchanged_since) = self.0.get_or_insert_with(|| (record.clone(), now));
        let seconds = record.lease_duration_seconds.clamp(0, i32::MAX.into()).unsigned_abs();
        let expiry = *unchanged_since + Duration::from_secs(seconds);
        (!record.holder_identity.is_empty() && record.holder_identity != identity && now < expiry).then_some(expiry)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const fn timing(lease: u64, renew_deadline: u64, retry: u64) -> Timing {
        let [lease, renew_deadline, retry] =
            [Duration::from_millis(lease), Duration::from_millis(renew_deadline), Duration::from_millis(retry)];
        Timing { lease, renew_deadline, retry }
    }
    const DEFAULT: Timing = timing(15_000, 10_000, 5_000);

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    #[test]
    fn writes_follow_client_go() {
        let shown = |record: &Record| json!(record);
        let time = |second: u8| format!("1970-01-01T00:00:0{second}.000000Z");
        let expected = |holder, seconds, acquired, renewed, transitions| {
            json!({"holderIdentity": holder, "leaseDurationSeconds": seconds, "acquireTime": time(acquired),
                   "renewTime": time(renewed), "leaseTransitions": transitions})
        };
        let created = Record::claim(None, "a", DEFAULT, at(1));
        assert_eq!(shown(&created), expected("a", 15, 1, 1, 0));
        assert_eq!(shown(&Record::claim(Some(&created), "a", DEFAULT, at(2))), expected("a", 15, 1, 2, 0));
        let taken = Record::claim(Some(&created), "b", DEFAULT, at(3));
        assert_eq!(shown(&taken), expected("b", 15, 3, 3, 1));
        assert_eq!(shown(&taken.released(at(4))), expected("", 1, 4, 4, 1));
    }

    #[test]
    fn even_a_long_dead_lease_is_waited_out_from_its_last_change() {
        let (mut observer, start) = (Observer::default(), Instant::now());
        let after = |seconds| start + Duration::from_secs(seconds);
        let ancient = Record::claim(None, "other", DEFAULT, at(0));
        assert_eq!(observer.held_until(&ancient, "me", start), Some(after(15)));
        let renewed = Record::claim(Some(&ancient), "other", DEFAULT, at(1));
        assert_eq!(observer.held_until(&renewed, "me", after(14)), Some(after(29)));
        assert_eq!(observer.held_until(&renewed, "me", after(29)), None);
        assert_eq!(observer.held_until(&ancient, "other", after(30)), None, "a restarted holder resumes at once");
        assert_eq!(observer.held_until(&ancient.released(at(2)), "me", after(30)), None);
    }

    #[test]
    fn authority_ends_before_the_lease_as_written() {
        for timing in [DEFAULT, timing(1_900, 1_800, 1_000), timing(137_000, 107_000, 26_000)] {
            timing.check().unwrap();
            assert!(timing.renewal_interval() < timing.authority());
            assert!(timing.authority() < Duration::from_secs(timing.lease.as_secs()));
        }
        for wrong in [
            timing(10_000, 10_000, 1_000),
            timing(15_000, 6_000, 5_000),
            timing(15_000, 10_000, 0),
            timing(900, 500, 100),
        ] {
            assert!(wrong.check().is_err(), "{wrong:?}");
        }
    }
}
