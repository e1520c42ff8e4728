//! The annotation that notes what was published for a VolumeAttachment whose PV has gone or has been replaced.

use std::sync::Arc;

use outrigger_common::{
    cluster::{StringMap, secrets::SecretRef},
    storage::{CsiVolume, VolumeSettings},
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// Holds a JSON list, oldest first.
const PUBLISHED_VOLUMES: &str = "attacher.outrigger/published-volumes";

/// What an unpublish needs of a volume.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct NotedVolume {
    handle: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    secret: Option<SecretRef>,
}

impl From<&CsiVolume> for NotedVolume {
    fn from(volume: &CsiVolume) -> Self {
        Self { handle: volume.handle.to_string(), secret: volume.settings.publish_secret.clone() }
    }
}

impl From<&NotedVolume> for CsiVolume {
    fn from(noted: &NotedVolume) -> Self {
        let settings = VolumeSettings { publish_secret: noted.secret.clone(), ..VolumeSettings::default() };
        Self { handle: noted.handle.as_str().into(), settings: Arc::new(settings) }
    }
}

/// Removes the annotation from `annotations`, and reads it. If it is unreadable the PV decides, as it does upstream.
pub fn take(annotations: &mut StringMap) -> Vec<NotedVolume> {
    annotations.remove(PUBLISHED_VOLUMES).and_then(|list| serde_json::from_str(&list).ok()).unwrap_or_default()
}

/// The `annotations` of a merge patch that notes exactly `volumes`.
pub fn patch(volumes: &[NotedVolume]) -> Value {
    json!({PUBLISHED_VOLUMES: json!(volumes).to_string()})
}
