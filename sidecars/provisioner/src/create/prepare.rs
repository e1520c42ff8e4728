//! Builds a fresh intent from a claim and the objects that it names.

use anyhow::{Context, anyhow, bail, ensure};
use outrigger_common::{
    cluster::{Object, api::Selection},
    driver::ControllerRpc,
    storage::{AttributesClass, Claim, ClaimRef, StorageClass, Usage, Volume},
};

use super::{Creator, Setback};
use crate::{
    intent::{
        Intent,
        recipe::Recipe,
        secrets::Names,
        source::{GRANT, Grant, Named, Source, SourceKind, Target},
        topology::{self, Placement, Segment},
    },
    protection,
};

/// What to prepare.
#[derive(Clone, Copy)]
pub struct Order<'a> {
    pub claim: &'a Claim,
    pub class: &'a StorageClass,
    pub name: &'a str,
    pub node: Option<&'a str>,
    /// Whether the driver has been asked for this volume before.
    pub has_begun: bool,
}

impl Creator {
    pub(super) async fn prepare(&self, order: Order<'_>) -> Result<Intent, Setback> {
        let Order { claim, class, name, .. } = order;
        let (meta, spec, settings) = (&claim.metadata, &claim.spec, &self.settings);
        let named = Named::by(claim);
        if let Some(named) = &named {
            self.check_reach(claim, named).await?;
        }
        let recipe = Recipe::of(class, self.shared.scope.plugin)?;
        let source_kind = match &named {
            Some(named) => {
                Some(named.check().map(|()| named.kind())?.ok_or_else(|| Setback::Populator(named.kind.clone()))?)
            }
            None => None,
        };
        let attributes_class = self.attributes_class(claim).await?;
        let needs = [
            Some(ControllerRpc::CreateDeleteVolume),
            source_kind.map(|kind| {
                if kind == SourceKind::Clone { ControllerRpc::CloneVolume } else { ControllerRpc::CreateDeleteSnapshot }
            }),
            attributes_class.as_ref().map(|_| ControllerRpc::ModifyVolume),
        ];
        needs.into_iter().flatten().try_for_each(|rpc| self.shared.require(rpc))?;
        if spec.has_selector {
            return Err(anyhow!("a claim with a selector cannot be provisioned").into());
        }

        let mut intent = Intent {
            name: name.into(),
            claim: ClaimRef {
                api_version: Claim::KIND.api_version.into(),
                kind: Claim::KIND.name.into(),
                namespace: meta.namespace.clone(),
                name: meta.name.clone(),
                uid: meta.uid.clone(),
                resource_version: meta.resource_version.0.to_string(),
            },
            class: class.metadata.name.clone(),
            class_uid: class.metadata.uid.clone(),
            in_tree: recipe.in_tree,
            policy: class.reclaim_policy.clone(),
            bytes: spec.resources.requests.storage.as_ref().context("the claim requests no storage")?.bytes()?,
            usage: Usage {
                access_modes: spec.access_modes.clone(),
                volume_mode: spec.volume_mode,
                fs_type: recipe.fs_type(&settings.default_fs_type)?,
                mount_options: class.mount_options.clone(),
            },
            counts_writers: self.shared.capabilities.can(ControllerRpc::SingleNodeMultiWriter),
            parameters: recipe.parameters()?,
            extra_metadata: settings.extra_metadata,
            secrets: recipe.secrets(&Names { volume: name, claim: &meta.key(), annotations: &meta.annotations })?,
            attributes_class,
            ..Intent::default()
        };
        intent.usage.capabilities(intent.counts_writers)?;
        if let Some((named, kind)) = named.zip(source_kind) {
            let target = self.target(claim, &intent, &recipe.class.provisioner, order.has_begun);
            intent.source = Some(self.source(kind, &named, &target).await?);
        }
        intent.placement = self.placement(order, &recipe)?;
        if let Some(name) = &intent.attributes_class {
            let found = self.shared.term.api.get::<AttributesClass>(&name.as_str().into()).await?;
            let found = found.with_context(|| format!("VolumeAttributesClass {name:?} not found"))?;
            if found.driver_name != self.author.driver {
                return Err(anyhow!("VolumeAttributesClass {name:?} is for the driver {}", found.driver_name).into());
            }
            intent.mutable_parameters = found.parameters;
        }
        Ok(intent)
    }

    pub(super) fn target<'a>(
        &self,
        claim: &'a Claim,
        intent: &Intent,
        provisioner: &'a str,
        has_begun: bool,
    ) -> Target<'a> {
        Target {
            claim,
            bytes: intent.bytes,
            provisioner,
            guards_volume_mode: self.settings.guards_volume_mode,
            has_begun,
        }
    }

    /// Checks the source, and protects it from deletion.
    pub(super) async fn source(&self, kind: SourceKind, named: &Named, target: &Target<'_>) -> anyhow::Result<Source> {
        let (api, key) = (&self.shared.term.api, named.key());
        let resolve = async {
            let (meta, id) = if kind == SourceKind::Snapshot {
                let snapshot = api.get(&key).await?.context("it does not exist")?;
                let content = api.get(&Target::content_of(&snapshot)?).await?.context("its content does not exist")?;
                let id = target.restore(&snapshot, &content)?;
                (snapshot.metadata, id)
            } else {
                let source = api.get(&key).await?.context("it does not exist")?;
                let volume: Volume =
                    api.get(&target.volume_of(&source)?).await?.context("its volume does not exist")?;
                let id = target.clone_of(&source, &volume)?;
                (source.metadata, id)
            };
            protection::hold(api, kind, &meta).await?;
            anyhow::Ok(Source { kind, object: key.to_string(), id })
        };
        resolve.await.with_context(|| format!("cannot use the {} {key} as the source", named.kind))
    }

    pub(super) async fn check_reach(&self, claim: &Claim, source: &Named) -> anyhow::Result<()> {
        let namespace = &claim.metadata.namespace;
        ensure!(
            !source.gives_namespace || self.crosses_namespaces,
            "dataSourceRef.namespace needs the feature gate CrossNamespaceVolumeDataSource"
        );
        if source.namespace == *namespace {
            return Ok(());
        }
        let (there, mut is_granted) =
            (Selection { namespace: source.namespace.clone(), ..Selection::default() }, false);
        let check = |json: &[u8]| {
            is_granted |= serde_json::from_slice::<Grant>(json).is_ok_and(|grant| grant.admits(namespace, source));
        };
        self.shared.term.api.list(GRANT, &there, check).await.context("cannot list ReferenceGrants")?;
        ensure!(is_granted, "no ReferenceGrant lets claims in {namespace} use the {} {}", source.kind, source.key());
        Ok(())
    }

    /// Unless the gate is given, the class counts only on a cluster that serves the kind. That can change.
    async fn attributes_class(&self, claim: &Claim) -> anyhow::Result<Option<String>> {
        let Some(name) = claim.spec.volume_attributes_class_name.clone().filter(|name| !name.is_empty()) else {
            return Ok(None);
        };
        if self.honours_attributes.get().is_none() && self.shared.term.api.serves(AttributesClass::KIND).await? {
            self.honours_attributes.get_or_init(|| true);
        }
        Ok((self.honours_attributes.get() == Some(&true)).then_some(name))
    }

    fn placement(&self, order: Order, recipe: &Recipe) -> Result<Option<Placement>, Setback> {
        let nodes = &self.shared.nodes;
        if !self.author.has_topology {
            return Ok(None);
        }
        if let Some((node, exists)) = order.node.and_then(|node| Some((node, nodes.lacks_csi_node(node)?))) {
            return Err(Setback::NoCsiNode { node: node.into(), exists });
        }
        let allowed = topology::allowed(&recipe.class.allowed_topologies)?;
        let place = || {
            let selected = order.node.map(|node| nodes.segment(node)).transpose()?;
            if selected == Some(Segment::default()) {
                bail!("the driver has registered no topology keys on the node {}", order.node.unwrap_or_default());
            }
            let selected = selected.as_ref();
            topology::place(&order.claim.metadata.name, selected, allowed, self.settings.topology, || {
                nodes.cluster(selected)
            })
        };
        place().context("cannot choose a topology").map_err(Setback::Awaits)
    }
}
