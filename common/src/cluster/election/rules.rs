//! client-go's election rules, so that a Go and a Rust replica can contend for one Lease.

use std::time::Duration;

use anyhow::ensure;
use jiff::Timestamp;
use k8s_openapi::{api::coordination::v1::LeaseSpec, apimachinery::pkg::apis::meta::v1::MicroTime};
use tokio::time::Instant;

/// The election's three periods.
#[derive(Clone, Copy, Debug)]
pub struct Timing {
    /// How long others wait for a silent leader.
    pub lease: Duration,
    /// How long the leader tries to renew.
    pub renew_deadline: Duration,
    /// The pause between renewals, and between attempts to take the Lease.
    pub retry: Duration,
}

impl Timing {
    /// Refuses the periods that client-go refuses.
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
    pub(super) fn validity(self) -> Duration {
        let written = Duration::from_secs(self.lease.as_secs());
        (self.retry + self.renew_deadline).min(written.mul_f64(0.85))
    }

    /// The pause between renewals, which leaves at least half of the validity for trying again.
    pub(super) fn renewal_interval(self) -> Duration {
        self.retry.min(self.validity() / 2)
    }
}

/// The Lease's `holderIdentity`, which is empty if the Lease is free.
pub fn holder(spec: &LeaseSpec) -> &str {
    spec.holder_identity.as_deref().unwrap_or_default()
}

/// What `identity` writes over `current`, to take or to keep the Lease.
pub fn acquired(current: Option<&LeaseSpec>, identity: &str, timing: Timing, now: Timestamp) -> LeaseSpec {
    let (acquire_time, lease_transitions) = match current {
        None => (Some(MicroTime(now)), 0),
        Some(own) if holder(own) == identity => (own.acquire_time.clone(), own.lease_transitions.unwrap_or(0)),
        Some(other) => (Some(MicroTime(now)), other.lease_transitions.unwrap_or(0).saturating_add(1)),
    };
    LeaseSpec {
        holder_identity: Some(identity.into()),
        lease_duration_seconds: Some(timing.lease.as_secs().try_into().unwrap_or(i32::MAX)),
        acquire_time,
        renew_time: Some(MicroTime(now)),
        lease_transitions: Some(lease_transitions),
        ..LeaseSpec::default()
    }
}

/// What the holder writes over `current` to hand the Lease on.
pub fn released(current: &LeaseSpec, now: Timestamp) -> LeaseSpec {
    LeaseSpec {
        holder_identity: Some(String::new()),
        lease_duration_seconds: Some(1),
        acquire_time: Some(MicroTime(now)),
        renew_time: Some(MicroTime(now)),
        lease_transitions: current.lease_transitions,
        ..LeaseSpec::default()
    }
}

/// Judges expiry by our own clock alone: the times in a Lease come from a clock that may be wrong.
#[derive(Default)]
pub struct Observer(Option<(LeaseSpec, Instant)>);

impl Observer {
    /// The moment from which `identity` may overwrite `spec`, if that is still to come.
    pub fn held_until(&mut self, spec: &LeaseSpec, identity: &str, now: Instant) -> Option<Instant> {
        self.0.take_if(|(seen, _)| seen != spec);
        let (_, unchanged_since) = self.0.get_or_insert_with(|| (spec.clone(), now));
        let seconds = spec.lease_duration_seconds.unwrap_or(0).try_into().unwrap_or(0);
        let expiry = *unchanged_since + Duration::from_secs(seconds);
        (!holder(spec).is_empty() && holder(spec) != identity && now < expiry).then_some(expiry)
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
        let shown = |record: &LeaseSpec| json!(record);
        let time = |second: u8| format!("1970-01-01T00:00:0{second}.000000Z");
        let expected = |holder, seconds, acquired_at, renewed, transitions| {
            json!({"holderIdentity": holder, "leaseDurationSeconds": seconds, "acquireTime": time(acquired_at),
                   "renewTime": time(renewed), "leaseTransitions": transitions})
        };
        let created = acquired(None, "a", DEFAULT, at(1));
        assert_eq!(shown(&created), expected("a", 15, 1, 1, 0));
        assert_eq!(shown(&acquired(Some(&created), "a", DEFAULT, at(2))), expected("a", 15, 1, 2, 0));
        let taken = acquired(Some(&created), "b", DEFAULT, at(3));
        assert_eq!(shown(&taken), expected("b", 15, 3, 3, 1));
        assert_eq!(shown(&released(&taken, at(4))), expected("", 1, 4, 4, 1));
    }

    #[test]
    fn even_a_long_dead_lease_is_waited_out_from_its_last_change() {
        let (mut observer, start) = (Observer::default(), Instant::now());
        let after = |seconds| start + Duration::from_secs(seconds);
        let ancient = acquired(None, "other", DEFAULT, at(0));
        assert_eq!(observer.held_until(&ancient, "me", start), Some(after(15)));
        let renewed = acquired(Some(&ancient), "other", DEFAULT, at(1));
        assert_eq!(observer.held_until(&renewed, "me", after(14)), Some(after(29)));
        assert_eq!(observer.held_until(&renewed, "me", after(29)), None);
        assert_eq!(observer.held_until(&ancient, "other", after(30)), None, "a restarted holder resumes at once");
        assert_eq!(observer.held_until(&released(&ancient, at(2)), "me", after(30)), None);
    }

    #[test]
    fn validity_ends_before_the_lease_as_written() {
        for timing in [DEFAULT, timing(1_900, 1_800, 1_000), timing(137_000, 107_000, 26_000)] {
            timing.check().unwrap();
            assert!(timing.renewal_interval() < timing.validity());
            assert!(timing.validity() < Duration::from_secs(timing.lease.as_secs()));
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
