//! A VolumeAttachment as it is decoded, with the part of its status that only its attacher reads.

use k8s_openapi::api::storage::v1 as storage;
use outrigger_common::{
    cluster::{Kind, ObjectMeta},
    object,
    storage::PersistentVolumeSpec,
    tags,
};
use serde::Deserialize;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Attachment {
    pub metadata: ObjectMeta,
    pub spec: Spec,
    pub status: Status,
}

tags!(Attachment { metadata: 1, spec: 2, status: 3 });
object!(Attachment, Kind::of::<storage::VolumeAttachment>(), Accept::Protobuf);

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    pub attacher: String,
    pub source: Source,
    pub node_name: String,
}

tags!(Spec { attacher: 1, source: 2, node_name: 3 });

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Source {
    pub persistent_volume_name: Option<String>,
    pub inline_volume_spec: Option<Box<PersistentVolumeSpec>>,
}

tags!(Source { persistent_volume_name: 1, inline_volume_spec: 2 });

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    pub attached: bool,
    pub attach_error: Option<VolumeError>,
}

tags!(Status { attached: 1, attach_error: 3 });

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct VolumeError {
    message: String,
}

tags!(VolumeError { message: 2 });
