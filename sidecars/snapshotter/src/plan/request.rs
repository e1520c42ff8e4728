//! Builds the requests to the driver from a content and its class.

use outrigger_common::{
    cluster::{StringMap, secrets::SecretRef},
    retry::Backoff,
    snapshot::SecretUse,
    storage::{RESERVED_PREFIX, name_from_uid},
    text::with_causes,
};
use outrigger_proto::csi;

use super::call::Call;
use crate::{
    content::{Content, Source},
    family::Family,
};

/// What the flags and the driver's capabilities say, for one kind of content.
#[derive(Clone, Debug)]
pub struct Settings {
    pub naming: Naming,
    pub extra_create_metadata: bool,
    /// Whether the driver has `LIST_SNAPSHOTS`.
    pub lists_snapshots: bool,
    pub backoff: Backoff,
}

/// How the name in a create call is made from the UID of the VolumeSnapshot or VolumeGroupSnapshot.
#[derive(Clone, Debug)]
pub struct Naming {
    pub prefix: String,
    pub length: i32,
}

impl Naming {
    pub fn name(&self, content: &Content) -> String {
        name_from_uid(&self.prefix, &content.owner.uid, self.length)
    }
}

/// A VolumeSnapshotClass or a VolumeGroupSnapshotClass.
#[derive(Clone, Debug, PartialEq)]
pub struct Class {
    /// Whether its `driver` is this sidecar's.
    pub is_ours: bool,
    pub parameters: StringMap,
}

/// The create call of a dynamic content.
pub fn create(settings: &Settings, content: &Content, class: &Class) -> Result<Call, String> {
    if content.owner.uid.is_empty() {
        return Err(format!("the content is not bound to a {}", content.words().kind));
    }
    let (name, parameters) = (settings.naming.name(content), parameters(settings, content, class)?);
    let secrets = StringMap::new();
    match content.source.clone() {
        Source::Volume(source_volume_id) => {
            Ok(Call::CreateSnapshot(csi::CreateSnapshotRequest { source_volume_id, name, secrets, parameters }))
        }
        Source::Volumes(source_volume_ids) => Ok(Call::CreateGroup(csi::CreateVolumeGroupSnapshotRequest {
            name,
            source_volume_ids,
            secrets,
            parameters,
        })),
        _ => Err("the content names no volume".into()),
    }
}

fn parameters(settings: &Settings, content: &Content, class: &Class) -> Result<StringMap, String> {
    let mut parameters = StringMap::new();
    for (key, value) in &class.parameters {
        if !key.starts_with(RESERVED_PREFIX) {
            parameters.insert(key.clone(), value.clone());
        } else if !SecretUse::is_parameter(key) {
            return Err(format!(
                "the class has the unknown parameter {key:?}, and the prefix {RESERVED_PREFIX} is reserved"
            ));
        }
    }
    if settings.extra_create_metadata {
        let stem = format!("{RESERVED_PREFIX}{}", content.words().kind.to_lowercase());
        parameters.insert(format!("{stem}/name"), content.owner.name.clone());
        parameters.insert(format!("{stem}/namespace"), content.owner.namespace.clone());
        parameters.insert(format!("{stem}content/name"), content.name.to_string());
    }
    Ok(parameters)
}

/// The call that asks for the state of an existing snapshot.
pub fn look_up(content: &Content, handle: &str) -> Result<Call, String> {
    Ok(match content.family() {
        Family::Snapshot => {
            Call::ListSnapshots(csi::ListSnapshotsRequest { snapshot_id: handle.into(), ..Default::default() })
        }
        Family::Group => {
            let members = listed_members(content);
            if members.is_empty() {
                return Err("neither the source nor the status of the content names a snapshot of the group".into());
            }
            get_group(handle, members)
        }
    })
}

pub fn get_group(handle: &str, snapshot_ids: Vec<String>) -> Call {
    let group_snapshot_id = handle.into();
    Call::GetGroup(csi::GetVolumeGroupSnapshotRequest { group_snapshot_id, snapshot_ids, ..Default::default() })
}

/// `members` counts only for a group.
pub fn delete(content: &Content, handle: &str, members: Vec<String>) -> Call {
    match content.family() {
        Family::Snapshot => {
            Call::DeleteSnapshot(csi::DeleteSnapshotRequest { snapshot_id: handle.into(), ..Default::default() })
        }
        Family::Group => Call::DeleteGroup(csi::DeleteVolumeGroupSnapshotRequest {
            group_snapshot_id: handle.into(),
            snapshot_ids: members,
            ..Default::default()
        }),
    }
}

/// The IDs of a group's snapshots, as its content's status or source has them.
pub fn listed_members(content: &Content) -> Vec<String> {
    let listed = content.status.iter().flat_map(|status| &status.members);
    let handles: Vec<String> = listed.map(|member| member.snapshot_handle.clone()).collect();
    match &content.source {
        Source::GroupSnapshot { members, .. } if handles.is_empty() => members.clone(),
        _ => handles,
    }
}

/// The Secret that the content's annotations name.
pub fn annotated_secret(content: &Content) -> Result<Option<SecretRef>, String> {
    match &content.secret {
        Some(secret) if secret.name.is_empty() || secret.namespace.is_empty() => {
            Err("the annotation deletion-secret-name or deletion-secret-namespace is empty".into())
        }
        secret => Ok(secret.clone()),
    }
}

/// The Secret that the class names for a look-up.
pub fn look_up_secret(content: &Content, class: &Class) -> Result<Option<SecretRef>, String> {
    let secret_use = match content.family() {
        Family::Snapshot => SecretUse::List,
        Family::Group => SecretUse::GetGroup,
    };
    secret_use.resolve(&class.parameters, content.name.as_str(), None).map_err(|error| with_causes(&*error))
}
