//! The two JSON patch operations that guarded writes need.

pub use ::json_patch::Patch;
use ::json_patch::{AddOperation, PatchOperation, TestOperation, jsonptr::PointerBuf};
use serde::Serialize;
use serde_json::json;

/// Fails the whole patch unless the field at `path` is `value`.
pub fn test(path: &[&str], value: impl Serialize) -> PatchOperation {
    PatchOperation::Test(TestOperation { path: PointerBuf::from_tokens(path.iter().copied()), value: json!(value) })
}

/// Replaces the field at `path` whole, whether or not it exists.
pub fn set(path: &[&str], value: impl Serialize) -> PatchOperation {
    PatchOperation::Add(AddOperation { path: PointerBuf::from_tokens(path.iter().copied()), value: json!(value) })
}
