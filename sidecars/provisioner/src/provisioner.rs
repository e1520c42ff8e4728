//! Starts the provisioner's parts, and tells each of the changes that concern it.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use outrigger_common::{
    cluster::{
        Key, Object,
        api::Access,
        store::{Change, Store},
    },
    controller::{Driver, Term},
    driver::{Capabilities, PluginService},
    storage::{PersistentVolume, StorageClass},
};

use crate::{
    audit,
    capacity::Publisher,
    context::Context,
    create::Creator,
    delete::Deleter,
    intent::{ProvisionerIdentity, source::SourceKind, work_key},
    journal::{Journal, Shard},
    nodes::{LocalNode, Nodes},
    options::{Environment, Options, TOPOLOGY},
    protection::Releasers,
    records::{ClaimRecord, VolumeRecord, index},
    scope::Scope,
};

const PERMISSION_RECHECK: Duration = Duration::from_secs(10);

/// What stays the same for as long as the process runs.
pub struct Config {
    pub options: Options,
    pub environment: Environment,
    /// The start of `csiProvisionerIdentity`.
    pub instance: String,
}

/// What the driver has said of itself.
#[derive(Clone, Debug, PartialEq)]
pub struct Profile {
    pub capabilities: Capabilities,
    /// With `--node-deployment`.
    pub local: Option<LocalNode>,
}

struct Provisioner {
    context: Arc<Context>,
    creator: Arc<Creator>,
    deleter: Arc<Deleter>,
    releasers: Releasers,
}

pub async fn start(term: &Term, driver: &Driver, config: &Config, profile: &Profile) -> anyhow::Result<()> {
    let options = &config.options;
    let has_topology = options.common.gates.is_on(TOPOLOGY)
        && profile.capabilities.serves(PluginService::VolumeAccessibilityConstraints);
    let this = Arc::new(Provisioner::new(term, driver, config, profile, has_topology)?);
    let Context { claims, volumes, classes, nodes, journal, publisher, .. } = &*this.context;

    term.watch(claims, &this, Provisioner::claim_changed);
    term.watch(volumes, &this, |this, change| this.deleter.volume_changed(change));
    term.watch(classes, &this, Provisioner::class_changed);
    if options.journal {
        term.watch(&journal.leases, &this, Provisioner::journal_changed);
    }
    if profile.local.is_none() && (has_topology || publisher.is_some()) {
        term.watch(&nodes.labels, &this, |this, change| this.node_changed(&change.key));
        term.watch(&nodes.keys, &this, |this, change| this.node_changed(&change.key));
        tokio::join!(nodes.labels.ready_or_refused(), nodes.keys.ready_or_refused());
    }
    tokio::join!(claims.ready(), volumes.ready(), classes.ready());
    journal.load().await;
    if !this.learn_permission().await {
        term.spawn(this.clone().await_permission());
    }

    term.spawn(journal.clone().run());
    term.on_shutdown(journal.clone().flush());
    this.creator.start();
    this.deleter.start();
    this.releasers.start(options.sweep_interval);
    if !options.audit_interval.is_zero() {
        term.spawn(audit::run(this.context.clone(), options.audit_interval));
    }
    match publisher {
        Some(publisher) => publisher.start(config.environment.pod.as_deref()).await,
        None => Ok(()),
    }
}

impl Provisioner {
    fn new(
        term: &Term,
        driver: &Driver,
        config: &Config,
        profile: &Profile,
        has_topology: bool,
    ) -> anyhow::Result<Self> {
        let Config { options, environment, instance } = config;
        let (name, plugin, node) = (&driver.name, driver.replaces, environment.node.as_deref());
        let competes = options.node_election.is_some();
        let scope = Scope { driver: name.clone(), plugin, local: profile.local.clone(), competes };
        let (for_claims, for_volumes) = (scope.clone(), scope.clone());
        let claims = Store::new(move |claim| for_claims.claim(claim)).indexed(ClaimRecord::index_keys);
        let volumes = Store::new(move |volume| for_volumes.volume(volume)).indexed(VolumeRecord::index_keys);
        let classes = Arc::new(Store::new(|class| Some(Arc::new(class))));
        let nodes = Arc::new(Nodes::new(name.clone(), profile.local.clone()));
        let publisher = options.capacity.as_ref().map(|capacity| {
            Publisher::new(term, driver, capacity, options.common.backoff, environment, &classes, &nodes)
        });
        let journal = Journal::new(&term.api, &options.common.election.namespace(), name, node, options.journal);
        let context = Arc::new(Context {
            term: term.clone(),
            driver: driver.clone(),
            capabilities: profile.capabilities.clone(),
            claims: claims.starting_from_cache().into(),
            volumes: volumes.starting_from_cache().into(),
            journal: journal.into(),
            publisher: publisher.transpose()?,
            may_patch_volumes: AtomicBool::new(true),
            scope,
            classes,
            nodes,
        });
        let identity = ProvisionerIdentity {
            driver: name.to_string(),
            plugin,
            identity: [instance, &**name].into_iter().chain(node).collect::<Vec<_>>().join("-"),
            has_topology,
            marks_read_only: options.volumes.marks_read_only,
        };
        let releasers = Releasers::new(&context, options);
        Ok(Self {
            creator: Creator::new(&context, options, identity, releasers.clone()).into(),
            deleter: Deleter::new(&context, options).into(),
            releasers,
            context,
        })
    }

    /// Asks whether the role may patch PVs. If the question itself fails, the role is taken to be the stock one.
    async fn learn_permission(&self) -> bool {
        let consequence = "PVs get no finalizer, so deleting a PV before its claim leaks the volume";
        let api = self.context.term.api.optional(consequence);
        let may_patch =
            api.may(&Access::new("patch", PersistentVolume::KIND)).await.unwrap_or(self.context.may_patch_volumes());
        self.context.may_patch_volumes.store(may_patch, Ordering::Relaxed);
        may_patch
    }

    async fn await_permission(self: Arc<Self>) {
        loop {
            tokio::time::sleep(PERMISSION_RECHECK).await;
            if self.learn_permission().await {
                break;
            }
        }
        for name in self.context.volumes.collect(|name, volume| volume.action.is_some().then(|| name.clone())) {
            self.deleter.queue.enqueue_now(&name);
        }
    }

    fn claim_changed(&self, Change { key, old, new }: &Change<ClaimRecord>) {
        let [before, after] = [old, new].map(|record| record.as_ref()?.waiting.as_ref());
        // A claim that is being deleted is about to go, so its back-off stands and the driver gets no call on that account.
        let leaving = after.filter(|claim| claim.metadata.is_deleting()).map(|claim| &claim.metadata.uid);
        for uid in before.into_iter().chain(after).map(|claim| &claim.metadata.uid) {
            if leaving == Some(uid) {
                self.creator.claim_queue.enqueue(&work_key(key, uid));
            } else {
                self.creator.claim_queue.enqueue_now(&work_key(key, uid));
            }
        }
        if new.as_ref().is_some_and(|claim| claim.is_deleting_clone_source) {
            self.releasers.enqueue(SourceKind::Clone, key);
        }
        if let Some(ClaimRecord { source: Some((kind, source)), waiting, .. }) = old
            // The snapshots that other provisioners restore are left to the sweep.
            && (waiting.is_some() || *kind == SourceKind::Clone)
        {
            self.releasers.enqueue(*kind, source);
        }
    }

    fn class_changed(&self, change: &Change<Arc<StorageClass>>) {
        for key in self.waiting(&index::class(change.key.as_str())) {
            self.creator.claim_queue.enqueue_now(&key);
        }
        if let Some(publisher) = &self.context.publisher {
            publisher.class_changed(&change.key);
        }
    }

    fn node_changed(&self, name: &Key) {
        let change = self.context.nodes.reindex(name);
        for index_key in [name.as_str(), ""].map(index::node) {
            self.waiting(&index_key).for_each(|key| self.creator.node_changed(&key));
        }
        if let Some(publisher) = &self.context.publisher {
            publisher.segments_changed(change);
        }
    }

    fn journal_changed(&self, change: &Change<Arc<Shard>>) {
        let diff = self.context.journal.observe(change);
        diff.added.iter().for_each(|key| self.creator.claim_queue.enqueue_now(key));
        diff.removed.iter().for_each(|intent| self.releasers.enqueue_source_of(intent));
    }

    /// The work keys of the waiting claims that are filed under `index_key`.
    fn waiting(&self, index_key: &Key) -> impl Iterator<Item = Key> {
        let work = |key: Key| Some(work_key(&key, &self.context.claims.get(key.as_str())?.waiting?.metadata.uid));
        self.context.claims.lookup(index_key).into_iter().filter_map(work)
    }
}
