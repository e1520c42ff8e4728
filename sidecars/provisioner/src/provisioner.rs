//! Starts the provisioner's parts, and tells each of the changes that concern it.

use std::{future::pending, sync::Arc};

use outrigger_common::{
    cluster::{
        Key,
        queue::Queue,
        store::{Change, Informer, Store},
    },
    controller::{Driver, Term},
    driver::{Capabilities, PluginService},
    storage::StorageClass,
};
use parking_lot::Mutex;

use crate::{
    audit,
    capacity::Publisher,
    context::{Context, patch_volumes},
    create::Creator,
    delete::Deleter,
    intent::{ProvisionerIdentity, source::SourceKind, work_key},
    journal::{Journal, Shard},
    nodes::{LocalNode, Nodes},
    options::{Options, TOPOLOGY, Variables},
    protection::Releasers,
    records::{ClaimName, ClaimRecord, VolumeRecord, index},
    scope::Scope,
};

/// What stays the same for as long as the process runs.
pub struct Config {
    pub options: Options,
    pub variables: Variables,
    /// The start of `csiProvisionerIdentity`.
    pub instance: String,
    /// A term holds this until its refused entries have left the journal, so that the next does not count them as open.
    pub journal_turn: Arc<tokio::sync::Mutex<()>>,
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
    term.watch(volumes, &this, Provisioner::volume_changed);
    term.watch(classes, &this, Provisioner::class_changed);
    let turn = config.journal_turn.clone().lock_owned().await;
    let hand_over = this.creator.clone().hand_over();
    term.after_end(async move {
        hand_over.await;
        drop(turn);
    });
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
    // If the question itself fails, the role is taken to be the stock one.
    let _ = term.api.may(&patch_volumes()).await;
    term.spawn(this.clone().add_finalizers_when_permitted());

    term.spawn(journal.clone().run());
    term.spawn(flush_when_closing(this.context.clone()));
    term.on_shutdown(this.creator.clone().hand_over());
    this.creator.start();
    this.deleter.start();
    this.releasers.start(options.sweep_interval);
    if !options.audit_interval.is_zero() {
        term.spawn(audit::run(this.context.clone(), options.audit_interval));
    }
    match publisher {
        Some(publisher) => publisher.start(config.variables.pod.as_deref()).await,
        None => Ok(()),
    }
}

/// Calls that are still running can take up the whole grace period, so the refused entries do not wait for them.
async fn flush_when_closing(context: Arc<Context>) {
    context.term.unless_closing(pending::<()>()).await;
    context.journal.flush().await;
}

impl Provisioner {
    fn new(
        term: &Term,
        driver: &Driver,
        config: &Config,
        profile: &Profile,
        has_topology: bool,
    ) -> anyhow::Result<Self> {
        let Config { options, variables, instance, .. } = config;
        let (name, plugin, node) = (&driver.name, driver.replaces, variables.node.as_deref());
        let competes = options.node_election.is_some();
        let scope = Scope { driver: name.clone(), plugin, local: profile.local.clone(), competes };
        let (for_claims, for_volumes) = (scope.clone(), scope.clone());
        let claims = Informer::all().starting_from_cache().subscribe(move |claim| for_claims.claim(claim));
        let volumes = Informer::all().starting_from_cache().subscribe(move |volume| for_volumes.volume(volume));
        let classes = Arc::new(Store::new(|class| Some(Arc::new(class))));
        let nodes = Arc::new(Nodes::new(name.clone(), profile.local.clone()));
        let publisher = options.capacity.as_ref().map(|capacity| {
            Publisher::new(term, driver, capacity, options.common.backoff, variables, &classes, &nodes)
        });
        let journal = Journal::new(&term.api, &options.common.election.namespace(), name, node, options.journal);
        let context = Arc::new(Context {
            term: term.clone(),
            driver: driver.clone(),
            capabilities: profile.capabilities.clone(),
            claims: claims.indexed(ClaimRecord::index_keys).into(),
            volumes: volumes.indexed(VolumeRecord::index_keys).into(),
            journal: journal.into(),
            claim_queue: Queue::new("claims", "provision", options.workers, options.common.backoff),
            held_volumes: Mutex::default(),
            publisher: publisher.transpose()?,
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

    async fn add_finalizers_when_permitted(self: Arc<Self>) {
        let Context { term, volumes, .. } = &*self.context;
        let permission = patch_volumes().permission;
        loop {
            term.api.until_missing(&permission).await;
            term.api.until_granted(&permission).await;
            for name in volumes.collect(|name, volume| volume.action.is_some().then(|| name.clone())) {
                self.deleter.queue.enqueue_now(&name);
            }
        }
    }

    fn claim_changed(&self, Change { key, old, new }: &Change<ClaimRecord>) {
        let [before, after] = [old, new].map(|record| record.as_ref()?.waiting.as_ref());
        // A claim that is being deleted is about to go, so its back-off stands and the driver gets no call on that account.
        let leaving = after.filter(|claim| claim.metadata.is_deleting()).map(|claim| &claim.metadata.uid);
        for uid in before.into_iter().chain(after).map(|claim| &claim.metadata.uid) {
            if leaving == Some(uid) {
                self.context.claim_queue.enqueue(&work_key(key, uid));
            } else {
                self.context.claim_queue.enqueue_now(&work_key(key, uid));
            }
        }
        if new.as_ref().is_some_and(|claim| claim.is_deleting_clone_source) {
            self.releasers.enqueue(SourceKind::Clone, key);
        }
        if let Some((kind, source)) = old.as_ref().and_then(|claim| claim.source.as_ref()) {
            self.releasers.enqueue(*kind, source);
        }
        if new.is_some() {
            self.deleter.spare_orphans(&index::claim(ClaimName::of(key)), None);
        }
    }

    fn volume_changed(&self, change: &Change<VolumeRecord>) {
        self.deleter.volume_changed(change);
        let Change { old, new, .. } = change;
        let has_same_claim = old.as_ref().zip(new.as_ref()).is_some_and(|(old, new)| old.has_same_claim(new));
        if let Some(new) = new.as_ref().filter(|_| !has_same_claim) {
            self.context.journal.mark_name_reused(new.claim_name);
        }
        // The claim has lost the PV that it was to bind to, or need no longer wait for an earlier claim's.
        if let Some(old) = old
            && (!has_same_claim || new.as_ref().is_some_and(|new| new.is_deletable != old.is_deletable))
        {
            self.context.wake_claim(old.claim_name);
        }
    }

    fn class_changed(&self, change: &Change<Arc<StorageClass>>) {
        for key in self.context.waiting(&index::class(change.key.as_str())) {
            self.context.claim_queue.enqueue_now(&key);
        }
        if let Some(publisher) = &self.context.publisher {
            publisher.class_changed(&change.key);
        }
    }

    fn node_changed(&self, name: &Key) {
        let change = self.context.nodes.reindex(name);
        self.creator.node_changed(name, &change);
        if let Some(publisher) = &self.context.publisher {
            publisher.segments_changed(change);
        }
    }

    fn journal_changed(&self, change: &Change<Arc<Shard>>) {
        let diff = self.context.journal.observe(change);
        diff.added.iter().for_each(|key| self.context.claim_queue.enqueue_now(key));
        diff.removed.iter().for_each(|intent| self.releasers.enqueue_source_of(intent));
    }
}
