//! The watches that the provisioner's parts share, and what wakes each part.

use std::{
    collections::HashSet,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use anyhow::ensure;
use outrigger_common::{
    cluster::{
        Key, Object,
        store::{Change, Store},
    },
    controller::Term,
    driver::{Capabilities, ControllerRpc, PluginService},
    storage::{SelectorTerm, StorageClass, Volume},
};
use parking_lot::Mutex;
use tokio::sync::mpsc;

use crate::{
    Profile, Sidecar,
    capacity::Publisher,
    create::Creator,
    delete::Deleter,
    intent::{Authorship, Intent, source::SourceKind, work_key},
    journal::{Found, Journal, Shard},
    nodes::{NodeKeys, NodeLabels, Nodes},
    options::TOPOLOGY,
    protection::Releaser,
    records::{ClaimRecord, Scope, VolumeRecord, term},
};

const PERMISSION_RECHECK: Duration = Duration::from_secs(10);

pub struct Shared {
    pub term: Term,
    pub scope: Scope,
    pub capabilities: Capabilities,
    pub claims: Arc<Store<ClaimRecord>>,
    pub volumes: Arc<Store<VolumeRecord>>,
    pub classes: Arc<Store<Arc<StorageClass>>>,
    pub nodes: Arc<Nodes>,
    pub journal: Arc<Journal>,
    /// The PVs that recovery may have written. Before one's volume is deleted, no other PV may name it.
    pub recovered: Mutex<HashSet<Key>>,
    publisher: Option<Arc<Publisher>>,
    can_patch_volumes: AtomicBool,
    settled: mpsc::UnboundedSender<Arc<Intent>>,
}

impl Shared {
    pub fn require(&self, rpc: ControllerRpc) -> anyhow::Result<()> {
        ensure!(self.capabilities.serves(PluginService::ControllerService), "the CSI driver lacks CONTROLLER_SERVICE");
        ensure!(self.capabilities.can(rpc), "the CSI driver lacks the capability {}", rpc.as_str_name());
        Ok(())
    }

    /// Without that, a PV gets no finalizer, because it could not be removed again.
    pub fn can_patch_volumes(&self) -> bool {
        self.can_patch_volumes.load(Ordering::Relaxed)
    }

    pub fn settle_entry(&self, found: &Found) {
        self.journal.clear(found);
        let _ = self.settled.send(found.entry.intent.clone());
    }

    /// A volume that cannot be reached must not hold its source, and with it a namespace, for ever.
    pub fn set_stuck(&self, intent: &Arc<Intent>, is_stuck: bool) {
        self.journal.set_stuck(&intent.name, is_stuck);
        if is_stuck {
            let _ = self.settled.send(intent.clone());
        }
    }

    /// For the segments of `affinity`, or else for `class`.
    pub fn refresh_capacity(&self, class: &str, affinity: &[SelectorTerm]) {
        if let Some(publisher) = &self.publisher {
            publisher.refresh(class, affinity);
        }
    }
}

struct Provisioner {
    shared: Arc<Shared>,
    creator: Arc<Creator>,
    deleter: Arc<Deleter>,
    releasers: Vec<Arc<Releaser>>,
}

pub async fn start(term: &Term, sidecar: &Sidecar, profile: &Profile) -> anyhow::Result<()> {
    let options = &sidecar.options;
    let has_topology = options.common.gates.is_on(TOPOLOGY)
        && profile.capabilities.serves(PluginService::VolumeAccessibilityConstraints);
    let (settled, mut settled_intents) = mpsc::unbounded_channel();
    let this = Arc::new(Provisioner::new(term, sidecar, profile, has_topology, settled)?);
    let Shared { claims, volumes, classes, nodes, journal, publisher, .. } = &*this.shared;

    term.watch(claims, &this, Provisioner::claim_changed);
    term.watch(volumes, &this, |this, change| this.deleter.volume_changed(change));
    term.watch(classes, &this, Provisioner::class_changed);
    if options.journal {
        term.watch(&journal.leases, &this, Provisioner::journal_changed);
    }
    if profile.local.is_none() && (has_topology || publisher.is_some()) {
        term.watch(&nodes.labels, &this, Provisioner::labels_changed);
        term.watch(&nodes.keys, &this, Provisioner::keys_changed);
        tokio::join!(nodes.labels.settled(), nodes.keys.settled());
        let (nodes, queue) = (nodes.clone(), this.creator.queue.clone());
        term.spawn(async move {
            tokio::join!(nodes.labels.ready(), nodes.keys.ready());
            queue.wake_all();
        });
    }
    tokio::join!(claims.ready(), volumes.ready(), classes.ready());
    journal.load().await;
    if !this.learn_permission().await {
        term.spawn(this.clone().await_permission());
    }

    term.spawn(journal.clone().run());
    term.after_draining(journal.clone().flush());
    let listener = this.clone();
    term.spawn(async move {
        while let Some(intent) = settled_intents.recv().await {
            listener.entry_went(&intent);
        }
    });
    this.creator.start();
    this.deleter.start();
    this.releasers.iter().for_each(|releaser| releaser.start(options.sweep_interval));
    match publisher {
        Some(publisher) => publisher.start(sidecar.environment.pod.as_deref()).await,
        None => Ok(()),
    }
}

impl Provisioner {
    fn new(
        term: &Term,
        sidecar: &Sidecar,
        profile: &Profile,
        has_topology: bool,
        settled: mpsc::UnboundedSender<Arc<Intent>>,
    ) -> anyhow::Result<Self> {
        let Sidecar { options, environment, instance } = sidecar;
        let (driver, plugin, node) = (&term.driver.name, term.driver.replaces, environment.node.as_deref());
        let scope =
            Scope { driver: driver.clone(), plugin, local: profile.local.clone(), competes: options.contest.is_some() };
        let (for_claims, for_volumes) = (scope.clone(), scope.clone());
        let classes = Arc::new(Store::new(|class| Some(Arc::new(class))));
        let nodes = Arc::new(Nodes::new(driver.clone(), profile.local.clone()));
        let publisher = options
            .capacity
            .as_ref()
            .map(|capacity| Publisher::new(term, capacity, options.common.backoff, environment, &classes, &nodes));
        let shared = Arc::new(Shared {
            term: term.clone(),
            capabilities: profile.capabilities.clone(),
            claims: Store::new(move |claim| for_claims.claim(claim))
                .indexed(ClaimRecord::terms)
                .starting_from_cache()
                .into(),
            volumes: Store::new(move |volume| for_volumes.volume(volume)).starting_from_cache().into(),
            journal: Journal::new(&term.api, &options.common.election.namespace(), driver, node, options.journal)
                .into(),
            recovered: Mutex::default(),
            publisher: publisher.transpose()?,
            can_patch_volumes: AtomicBool::new(true),
            scope,
            classes,
            nodes,
            settled,
        });
        let author = Authorship {
            driver: driver.to_string(),
            plugin,
            identity: [instance, &**driver].into_iter().chain(node).collect::<Vec<_>>().join("-"),
            has_topology,
            marks_read_only: options.volumes.marks_read_only,
        };
        let creator = Creator::new(&shared, options, author);
        Ok(Self {
            deleter: Deleter::new(&shared, options, &creator.queue),
            releasers: Releaser::all(&shared, options),
            creator,
            shared,
        })
    }

    /// If the question itself fails, the role is taken to be the stock one.
    async fn learn_permission(&self) -> bool {
        let api = self
            .shared
            .term
            .api
            .if_forbidden("PVs get no finalizer, so deleting a PV before its claim leaks the volume");
        let can_patch = api.may("patch", Volume::KIND).await.unwrap_or(self.shared.can_patch_volumes());
        self.shared.can_patch_volumes.store(can_patch, Ordering::Relaxed);
        can_patch
    }

    async fn await_permission(self: Arc<Self>) {
        loop {
            tokio::time::sleep(PERMISSION_RECHECK).await;
            if self.learn_permission().await {
                break;
            }
        }
        let waiting = self.shared.volumes.collect(|name, volume| volume.chore.is_some().then(|| name.clone()));
        waiting.iter().for_each(|name| self.deleter.queue.wake(name));
    }

    fn claim_changed(&self, Change { key, old, new }: &Change<ClaimRecord>) {
        let [before, after] = [old, new].map(|record| record.as_ref()?.waiting.as_ref());
        for claim in before.into_iter().chain(after) {
            self.creator.queue.wake(&work_key(key, &claim.metadata.uid));
        }
        if new.as_ref().is_some_and(|claim| claim.is_held) {
            self.release(SourceKind::Clone, key);
        }
        if let Some(ClaimRecord { source: Some((kind, source)), waiting, .. }) = old
            // Another driver's snapshots are left to the sweep.
            && (waiting.is_some() || *kind == SourceKind::Clone)
        {
            self.release(*kind, source);
        }
    }

    fn class_changed(&self, change: &Change<Arc<StorageClass>>) {
        self.waiting(&term::class(change.key.as_str())).for_each(|key| self.creator.queue.wake(&key));
        self.shared.publisher.iter().for_each(|publisher| publisher.class_changed(&change.key));
    }

    fn labels_changed(&self, change: &Change<NodeLabels>) {
        self.shared.nodes.labels_changed();
        self.node_changed(&change.key);
    }

    fn keys_changed(&self, change: &Change<NodeKeys>) {
        self.shared.nodes.keys_changed(change);
        self.node_changed(&change.key);
    }

    fn node_changed(&self, name: &Key) {
        for term in [name.as_str(), ""].map(term::node) {
            self.waiting(&term).for_each(|key| self.creator.node_changed(&key));
        }
        self.shared.publisher.iter().for_each(|publisher| publisher.node_changed(name));
    }

    fn journal_changed(&self, change: &Change<Arc<Shard>>) {
        let news = self.shared.journal.observe(change);
        news.came.iter().for_each(|key| self.creator.queue.wake(key));
        news.went.iter().for_each(|intent| self.entry_went(intent));
    }

    fn entry_went(&self, intent: &Intent) {
        self.deleter.nudge(&intent.name.as_str().into());
        if let Some(source) = &intent.source {
            self.release(source.kind, &source.object.as_str().into());
        }
    }

    fn release(&self, kind: SourceKind, source: &Key) {
        self.releasers.iter().for_each(|releaser| releaser.consider(kind, source));
    }

    /// The work keys of the waiting claims that are filed under `term`.
    fn waiting(&self, term: &Key) -> impl Iterator<Item = Key> {
        let work = |key: Key| Some(work_key(&key, &self.shared.claims.get(key.as_str())?.waiting?.metadata.uid));
        self.shared.claims.lookup(term).into_iter().filter_map(work)
    }
}
