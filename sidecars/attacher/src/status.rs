//! The patches of a VolumeAttachment's status. A JSON patch replaces each field whole, so no stale key survives in it.

use k8s_openapi::{
    api::storage::v1::{VolumeAttachmentStatus, VolumeError},
    apimachinery::pkg::apis::meta::v1::Time,
    jiff::Timestamp,
};
use outrigger_common::{
    cluster::{
        StringMap,
        api::{Patch, json_patch},
        non_empty,
    },
    driver::Code,
    text,
};
use serde_json::json;

/// The API server refuses a longer message.
const MESSAGE_LIMIT: usize = 1024;

pub fn attached(uid: &str, publish_context: StringMap) -> Patch {
    let status = VolumeAttachmentStatus {
        attached: true,
        attachment_metadata: non_empty(publish_context),
        ..Default::default()
    };
    replace(uid, &status, &["attached", "attachmentMetadata", "attachError"])
}

pub fn detached(uid: &str) -> Patch {
    replace(uid, &VolumeAttachmentStatus::default(), &["attached", "attachmentMetadata", "detachError"])
}

/// It fails unless `status.attached` is still `attached`. Nothing would clear an error that came after a success.
pub fn attach_error(uid: &str, attached: bool, message: &str, code: Option<Code>) -> Patch {
    let error = VolumeError { error_code: code.and_then(|code| code.0.try_into().ok()), ..volume_error(message) };
    let status = VolumeAttachmentStatus { attach_error: Some(error), ..Default::default() };
    let mut operations = operations(uid, &status, &["attachError"]);
    operations.0.push(json_patch::test(&["status", "attached"], attached));
    Patch::Json(operations)
}

pub fn no_attach_error(uid: &str) -> Patch {
    replace(uid, &VolumeAttachmentStatus::default(), &["attachError"])
}

pub fn detach_error(uid: &str, message: &str) -> Patch {
    let status = VolumeAttachmentStatus { detach_error: Some(volume_error(message)), ..Default::default() };
    replace(uid, &status, &["detachError"])
}

fn volume_error(message: &str) -> VolumeError {
    VolumeError {
        time: Some(Time(Timestamp::now())),
        message: Some(text::prefix(message, MESSAGE_LIMIT).into()),
        error_code: None,
    }
}

/// Gives `fields` their values in `status`, and clears those that it lacks, on the VolumeAttachment with this `uid`.
fn replace(uid: &str, status: &VolumeAttachmentStatus, fields: &[&str]) -> Patch {
    Patch::Json(operations(uid, status, fields))
}

fn operations(uid: &str, status: &VolumeAttachmentStatus, fields: &[&str]) -> json_patch::Patch {
    let status = json!(status);
    let mut operations = vec![json_patch::test(&["metadata", "uid"], uid)];
    operations.extend(fields.iter().map(|field| json_patch::set(&["status", field], status.get(field))));
    json_patch::Patch(operations)
}
