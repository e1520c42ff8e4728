//! Builds a fresh intent from a claim and the objects that it names.

use std::sync::Arc;

use anyhow::{Context as _, anyhow, ensure};
use outrigger_common::{
    cluster::{
        Object, ObjectMeta, StringMap,
        api::{Encoded, Selector, ServedVersion},
    },
    driver::{ControllerRpc, Origin},
    storage::{ClaimRef, PersistentVolume, PersistentVolumeClaim, Usage, VolumeAttributesClass},
    text,
};
use outrigger_proto::csi::GetCapacityRequest;

use super::{observed::Failure, step::IntentInputs};
use crate::{
    context::Context,
    intent::{
        Intent,
        claim_metadata::ClaimMetadata,
        class::ResolvedClass,
        secrets::Names,
        source::{GRANT, Grant, Named, Source, SourceKind, Target},
        topology::{self, Placement},
    },
    nodes::NodeError,
    options::{self, ATTRIBUTES, CROSS_NAMESPACE, Options},
};

/// Reads what an intent needs. It writes nothing.
pub struct Preparer {
    context: Arc<Context>,
    settings: options::Volumes,
    has_topology: bool,
    crosses_namespaces: bool,
    /// The feature gate `VolumeAttributesClass`, if it was given.
    attributes_gate: Option<bool>,
    /// The version at which VolumeAttributesClasses are served, once discovery has found one.
    attributes_version: ServedVersion,
}

/// An intent, and the metadata of its source.
pub struct Prepared {
    pub intent: Intent,
    pub source: Option<ObjectMeta>,
}

impl Preparer {
    pub fn new(context: &Arc<Context>, options: &Options, has_topology: bool) -> Self {
        Self {
            context: context.clone(),
            settings: options.volumes.clone(),
            has_topology,
            crosses_namespaces: options.common.gates.is_on(CROSS_NAMESPACE),
            attributes_gate: options.common.gates.given(ATTRIBUTES),
            attributes_version: ServedVersion::among(&VolumeAttributesClass::VERSIONS),
        }
    }

    pub async fn prepare(&self, inputs: &IntentInputs) -> Result<Prepared, Failure> {
        let IntentInputs { claim, class, name, .. } = inputs;
        let (meta, spec, settings) = (&claim.metadata, &claim.spec, &self.settings);
        let named = Named::by(claim);
        if let Some(named) = &named {
            self.check_namespace(claim, named).await?;
        }
        let resolved = ResolvedClass::of(class, self.context.scope.plugin)?;
        let mut source_kind = None;
        if let Some(named) = &named {
            named.check()?;
            source_kind = Some(named.kind().ok_or_else(|| Failure::Populator(named.kind.clone()))?);
        }
        let attributes_class = self.attributes_class(claim).await?;
        self.context.require(ControllerRpc::CreateDeleteVolume)?;
        match source_kind {
            Some(SourceKind::Clone) => self.context.require(ControllerRpc::CloneVolume)?,
            Some(SourceKind::Snapshot) => self.context.require(ControllerRpc::CreateDeleteSnapshot)?,
            None => {}
        }
        if attributes_class.is_some() {
            self.context.require(ControllerRpc::ModifyVolume)?;
        }
        if spec.selector.is_some() {
            return Err(anyhow!("a claim with a selector cannot be provisioned").into());
        }

        let mut intent = Intent {
            name: name.clone(),
            claim: ClaimRef {
                api_version: PersistentVolumeClaim::KIND.api_version.into(),
                kind: PersistentVolumeClaim::KIND.name.into(),
                namespace: meta.namespace.clone(),
                name: meta.name.clone(),
                uid: meta.uid.clone(),
                resource_version: meta.resource_version.0.to_string(),
            },
            class: class.metadata.name.clone(),
            class_uid: class.metadata.uid.clone(),
            in_tree: resolved.in_tree,
            policy: class.reclaim_policy,
            bytes: spec.resources.requests.storage.as_ref().context("the claim requests no storage")?.bytes()?,
            usage: Usage {
                access_modes: spec.access_modes.clone(),
                volume_mode: spec.volume_mode,
                fs_type: resolved.fs_type(&settings.default_fs_type)?,
                mount_options: class.mount_options.clone(),
            },
            single_node_multi_writer: self.context.capabilities.can(ControllerRpc::SingleNodeMultiWriter),
            parameters: resolved.parameters()?,
            extra_metadata: settings.extra_metadata,
            claim_metadata: ClaimMetadata::select(meta, &settings.claim_labels, &settings.claim_annotations),
            secrets: resolved.secrets(&Names { volume: name, claim: &meta.key(), annotations: &meta.annotations })?,
            attributes_class,
            ..Intent::default()
        };
        intent.usage.capabilities(intent.single_node_multi_writer)?;
        intent.claim_metadata.check_size(&intent.all_parameters())?;
        let mut source = None;
        if let Some((named, kind)) = named.zip(source_kind) {
            let target = self.target(claim, &intent, &resolved.class.provisioner, inputs.has_begun);
            let (found, metadata) = self.source(kind, &named, &target).await?;
            intent.source = Some(found);
            source = Some(metadata);
        }
        if let Some(name) = &intent.attributes_class {
            intent.mutable_parameters = self.mutable_parameters(name).await?;
        }
        // No await may follow this. If it fails, the claim must be waiting for a Node's change before one can arrive.
        intent.placement = self.placement(inputs, &resolved)?;
        intent.node = inputs.node.clone().filter(|_| intent.placement.is_some());
        Ok(Prepared { intent, source })
    }

    /// Whether the source in a journal entry's `intent` is the one that the claim names, and may use.
    pub async fn has_source(&self, claim: &PersistentVolumeClaim, intent: &Intent) -> anyhow::Result<bool> {
        let Some(source) = &intent.source else { return Ok(true) };
        let named = Named::by(claim).context("the claim names no source")?;
        self.check_namespace(claim, &named).await?;
        let target = self.target(claim, intent, &self.context.driver.name, true);
        Ok(self.source(source.kind, &named, &target).await?.0 == *source)
    }

    /// Whether the driver reports enough capacity for the claim on this node. None if it cannot be asked.
    pub async fn has_room(&self, inputs: &IntentInputs) -> Option<bool> {
        let intent = self.prepare(inputs).await.ok()?.intent;
        let request = intent.request(StringMap::new()).ok()?;
        let here = self.context.scope.local.as_ref()?.segment.clone().unwrap_or_default();
        let topologies = match request.accessibility_requirements {
            Some(requirements) => requirements.requisite,
            None => vec![here.to_csi()],
        };
        for topology in topologies {
            let question = GetCapacityRequest {
                volume_capabilities: request.volume_capabilities.clone(),
                parameters: request.parameters.clone(),
                accessible_topology: Some(topology),
            };
            if self.context.driver.call(Origin::Native, question).await.ok()?.available_capacity >= intent.bytes.0 {
                return Some(true);
            }
        }
        Some(false)
    }

    fn target<'a>(
        &self,
        claim: &'a PersistentVolumeClaim,
        intent: &Intent,
        provisioner: &'a str,
        has_begun: bool,
    ) -> Target<'a> {
        let guards_volume_mode = self.settings.guards_volume_mode;
        Target { claim, bytes: intent.bytes, provisioner, guards_volume_mode, has_begun }
    }

    async fn source(
        &self,
        kind: SourceKind,
        named: &Named,
        target: &Target<'_>,
    ) -> anyhow::Result<(Source, ObjectMeta)> {
        let (api, key) = (&self.context.term.api, named.key());
        let resolve = async {
            let (meta, id) = if kind == SourceKind::Snapshot {
                let snapshot = api.get(&key).await?.context("it does not exist")?;
                let content = api.get(&Target::content_of(&snapshot)?).await?.context("its content does not exist")?;
                let id = target.restore(&snapshot, &content)?;
                (snapshot.metadata, id)
            } else {
                let source = api.get(&key).await?.context("it does not exist")?;
                let volume: PersistentVolume =
                    api.get(&target.volume_of(&source)?).await?.context("its volume does not exist")?;
                let id = target.clone_of(&source, &volume)?;
                (source.metadata, id)
            };
            anyhow::Ok((Source { kind, object: key.to_string(), id }, meta))
        };
        resolve.await.with_context(|| format!("cannot use the {} {key} as the source", named.kind))
    }

    /// Fails if the source is in another namespace, and no ReferenceGrant there lets the claim use it.
    async fn check_namespace(&self, claim: &PersistentVolumeClaim, source: &Named) -> anyhow::Result<()> {
        let namespace = &claim.metadata.namespace;
        ensure!(
            !source.gives_namespace || self.crosses_namespaces,
            "dataSourceRef.namespace needs the feature gate CrossNamespaceVolumeDataSource"
        );
        if source.namespace == *namespace {
            return Ok(());
        }
        let there = Selector { namespace: source.namespace.clone(), ..Selector::default() };
        let mut is_granted = false;
        let check =
            |grant: &Encoded| is_granted |= grant.decode::<Grant>().is_ok_and(|it| it.admits(namespace, source));
        self.context.term.api.list(GRANT, &there, check).await.context("cannot list ReferenceGrants")?;
        ensure!(is_granted, "no ReferenceGrant lets claims in {namespace} use the {} {}", source.kind, source.key());
        Ok(())
    }

    /// The claim's VolumeAttributesClass. Unless the feature gate is given, it counts only where the API server serves
    /// that kind.
    async fn attributes_class(&self, claim: &PersistentVolumeClaim) -> anyhow::Result<Option<String>> {
        let Some(name) = claim.spec.volume_attributes_class_name.clone().filter(|name| !name.is_empty()) else {
            return Ok(None);
        };
        if self.attributes_gate == Some(false) {
            return Ok(None);
        }
        let is_served = self.attributes_version.find(&self.context.term.api).await?.is_some();
        Ok((self.attributes_gate.is_some() || is_served).then_some(name))
    }

    async fn mutable_parameters(&self, name: &str) -> anyhow::Result<StringMap> {
        let served = self.attributes_version.find(&self.context.term.api).await?;
        let kind = served.context("the API server serves no VolumeAttributesClasses")?;
        let found = self.context.term.api.get_raw(kind, &name.into()).await?;
        let class: VolumeAttributesClass =
            found.with_context(|| format!("VolumeAttributesClass {name:?} not found"))?.decode()?;
        let driver = &class.driver_name;
        ensure!(*driver == *self.context.driver.name, "VolumeAttributesClass {name:?} is for the driver {driver}");
        Ok(class.parameters)
    }

    fn placement(&self, inputs: &IntentInputs, resolved: &ResolvedClass) -> Result<Option<Placement>, Failure> {
        if !self.has_topology {
            return Ok(None);
        }
        let nodes = &self.context.nodes;
        let no_topology = |cause: String| Failure::NoTopology(format!("cannot choose a topology: {cause}"));
        let allowed = topology::allowed(&resolved.class.allowed_topologies)?;
        let selected = match &inputs.node {
            None => None,
            Some(node) => match nodes.segment_of(node) {
                Ok(segment) if segment.is_empty() => {
                    return Err(no_topology(format!(
                        "the driver has registered no topology keys on the node {node:?}"
                    )));
                }
                Ok(segment) => Some(segment),
                Err(NodeError::NoCsiNode { node_exists, .. }) => return Err(Failure::NoCsiNode { node_exists }),
                Err(error) => return Err(no_topology(error.to_string())),
            },
        };
        let cluster = || Ok(nodes.requisite(selected.as_ref())?);
        topology::place(&inputs.claim.metadata.name, selected.as_ref(), allowed, self.settings.topology, cluster)
            .map_err(|error| no_topology(text::with_causes(&*error)))
    }
}
