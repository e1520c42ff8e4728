//! Leases, as the election, the journal and the preflight check read them.

use k8s_openapi::api::coordination::v1 as coordination;
use serde::Deserialize;

use super::{Kind, ObjectMeta};

/// A Lease. Its `spec` is small, so it is kept whole.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
#[expect(missing_docs, reason = "the fields are those of the Kubernetes API")]
pub struct Lease {
    pub metadata: ObjectMeta,
    pub spec: coordination::LeaseSpec,
}

crate::tags!(Lease { metadata: 1, spec: 2 });
crate::tags!(coordination::LeaseSpec {
    holder_identity: 1,
    lease_duration_seconds: 2,
    acquire_time: 3,
    renew_time: 4,
    lease_transitions: 5,
    strategy: 6,
    preferred_holder: 7
});
crate::object!(Lease, Kind::of::<coordination::Lease>(), Accept::Protobuf);
