//! The intent itself, and the `CreateVolume` request that it stands for.

use anyhow::ensure;
use outrigger_common::{
    cluster::{Key, StringMap},
    driver::Origin,
    storage::{AccessError, Bytes, ClaimRef, ReclaimPolicy, Usage, name_from_uid, object_names},
};
use outrigger_proto::csi::{CapacityRange, CreateVolumeRequest};
use serde::{Deserialize, Serialize};

use super::{claim_metadata::ClaimMetadata, secrets::Secrets, source::Source, topology::Placement};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Intent {
    /// The name of the volume, and of its PV.
    pub name: String,
    pub claim: ClaimRef,
    pub class: String,
    pub class_uid: String,
    /// Whether the class names the in-tree plugin.
    pub in_tree: bool,
    pub policy: ReclaimPolicy,
    pub bytes: Bytes,
    pub usage: Usage,
    #[serde(rename = "countsWriters")]
    pub single_node_multi_writer: bool,
    pub parameters: StringMap,
    pub extra_metadata: bool,
    pub claim_metadata: ClaimMetadata,
    pub attributes_class: Option<String>,
    pub mutable_parameters: StringMap,
    pub source: Option<Source>,
    /// The selected node for which the placement was chosen.
    pub node: Option<String>,
    pub placement: Option<Placement>,
    pub secrets: Secrets,
}

impl Intent {
    pub fn key(&self) -> Key {
        work_key(&self.claim.key(), &self.claim.uid)
    }

    pub fn origin(&self) -> Origin {
        if self.in_tree { Origin::Migrated } else { Origin::Native }
    }

    /// Whether the two differ at most in the version of the claim that they were built from.
    pub fn is_equivalent(&self, other: &Self) -> bool {
        let claim = ClaimRef { resource_version: other.claim.resource_version.clone(), ..self.claim.clone() };
        Self { claim, ..self.clone() } == *other
    }

    /// Whether the two differ at most in that, and in the topologies that they offer.
    pub fn is_equivalent_but_for_placement(&self, other: &Self) -> bool {
        Self { placement: other.placement.clone(), ..self.clone() }.is_equivalent(other)
    }

    /// Whether the driver cannot tell the two apart.
    pub fn has_same_request(&self, other: &Self) -> bool {
        self.request(StringMap::new()) == other.request(StringMap::new())
            && self.secrets.provisioner == other.secrets.provisioner
    }

    /// The `parameters` of the request.
    pub fn all_parameters(&self) -> StringMap {
        let mut parameters = self.claim_metadata.parameters();
        parameters.extend(self.parameters.clone());
        if self.extra_metadata {
            parameters.extend(object_names(&self.claim.key(), &self.name));
        }
        parameters
    }

    pub fn request(&self, secrets: StringMap) -> Result<CreateVolumeRequest, AccessError> {
        Ok(CreateVolumeRequest {
            name: self.name.clone(),
            capacity_range: Some(CapacityRange { required_bytes: self.bytes.0, limit_bytes: 0 }),
            volume_capabilities: self.usage.capabilities(self.single_node_multi_writer)?,
            parameters: self.all_parameters(),
            secrets,
            volume_content_source: self.source.as_ref().map(Source::to_csi),
            accessibility_requirements: self.placement.as_ref().map(Placement::to_csi),
            mutable_parameters: self.mutable_parameters.clone(),
        })
    }
}

/// `namespace/name/uid`: a new claim of the same name is other work.
pub fn work_key(claim: &Key, uid: &str) -> Key {
    Key::new(claim.as_str(), uid)
}

/// The claim and the UID in a [`work_key`].
pub fn split_work_key(key: &Key) -> (Key, &str) {
    let (claim, uid) = key.as_str().rsplit_once('/').unwrap_or_default();
    (claim.into(), uid)
}

/// How a volume is named after its claim.
#[derive(Clone, Default)]
pub struct Naming {
    pub prefix: String,
    pub length: i32,
}

impl Naming {
    pub fn name(&self, uid: &str) -> anyhow::Result<String> {
        ensure!(!self.prefix.is_empty(), "--volume-name-prefix is empty");
        Ok(name_from_uid(&self.prefix, uid, self.length))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shortened_name_has_no_dashes_in_its_digits() {
        let name = |prefix: &str, length| Naming { prefix: prefix.into(), length }.name("0123-4567").ok();
        assert_eq!(
            [name("pvc", -1), name("a-b", 6), name("x", 32)].map(Option::unwrap),
            ["pvc-0123-4567", "a-b-012345", "x-01234567"]
        );
        assert_eq!(name("", -1), None);
    }
}
