//! Helpers for the sidecars' unit tests.

use proptest::test_runner::{Config, RngSeed};

/// Settings under which a property test tries the same `cases` on every run.
pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(0x0C51), failure_persistence: None, ..Config::default() }
}

/// Encodes one of k8s-pb's messages, and decodes it as a slim record.
#[cfg(feature = "cluster")]
#[expect(clippy::expect_used, clippy::missing_panics_doc, reason = "only tests use this")]
pub fn from_protobuf<T: crate::cluster::protobuf::Decode>(message: &impl prost::Message) -> T {
    T::decode(crate::cluster::protobuf::Value::Bytes(&message.encode_to_vec())).expect("it does not decode")
}
