//! The API's string enums. Each has a variant for values that are newer than this code.

use serde::{Deserialize, Serialize};

/// The phase of a PV or a claim.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub enum Phase {
    /// A claim and a PV are bound to each other.
    Bound,
    /// The PV's claim has been deleted.
    Released,
    /// Kubernetes could not reclaim the PV, and will not release it again.
    Failed,
    /// Any other phase.
    #[default]
    #[serde(other)]
    Other,
}

/// What becomes of a volume once its claim is deleted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum ReclaimPolicy {
    /// The volume is kept.
    #[default]
    Retain,
    /// The volume is deleted.
    Delete,
    /// `Recycle`, or a policy that we do not know.
    #[serde(other)]
    Other,
}

/// When a StorageClass has its volumes made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub enum BindingMode {
    /// Once the scheduler has chosen a node.
    WaitForFirstConsumer,
    /// `Immediate`, or a mode that we do not know.
    #[default]
    #[serde(other)]
    Other,
}

/// How a node selector compares a label with its values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[expect(missing_docs, reason = "the variants are those of the Kubernetes API")]
pub enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
    Gt,
    Lt,
    #[default]
    #[serde(other)]
    Other,
}

crate::string_enums!(Phase, ReclaimPolicy, BindingMode, Operator);
