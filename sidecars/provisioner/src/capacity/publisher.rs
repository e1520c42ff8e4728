//! Starts the work on CSIStorageCapacity objects, and turns changes in the cluster into keys for its two workqueues.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use anyhow::Context;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use metrics::gauge;
use outrigger_common::{
    cluster::{
        Key, StringMap,
        api::{Api, Selector},
        queue::{Outcome, Queue, Trigger},
        store::{Change, Informer, Status, Store},
    },
    controller::{Driver, Term},
    retry::{Backoff, LastError},
    storage::{SelectorTerm, StorageClass},
};
use tokio::{sync::Notify, time::sleep};

use super::{
    cleanup,
    inventory::{Inventory, PublishedClasses, Survey},
    labels::labels,
    owner::{self, OwnerError},
    record::{CapacityRecord, CsiStorageCapacity, Target},
    refresh::Refresher,
};
use crate::{
    intent::topology::Segment,
    nodes::Nodes,
    options::{self, Variables},
    segment_index::SegmentChange,
};

const GAUGE_INTERVAL: Duration = Duration::from_millis(250);
const STARTUP_RETRY_INTERVAL: Duration = Duration::from_secs(5);
/// The only key of the cleanup queue.
const CLEANUP: &str = "obsolete-capacity";

pub struct Publisher {
    term: Term,
    driver: Driver,
    /// It has the rate limit of `--kube-api-capacity-qps`.
    api: Api,
    options: options::Capacity,
    namespace: String,
    labels: StringMap,
    classes: PublishedClasses,
    nodes: Arc<Nodes>,
    /// Its keys are [`Target`]s.
    refresh_queue: Arc<Queue>,
    cleanup_queue: Arc<Queue>,
    /// These need the owner, which only the API server can tell.
    started: OnceLock<(Inventory, Refresher)>,
    gauges_are_stale: Notify,
}

/// Why targets are refreshed.
#[derive(Clone, Copy)]
enum Cause {
    /// The capacity may have changed, as it can at any time.
    Poll,
    /// A volume has been created or deleted in the segment.
    Volume,
    /// The StorageClass or the segment is new.
    NewTarget,
}

impl Cause {
    /// A missing object keeps pods from being scheduled, so it goes before the periodic refreshes.
    fn trigger(self, has_object: bool) -> Trigger {
        match self {
            Self::Poll | Self::NewTarget if has_object => Trigger::Resync,
            Self::Poll | Self::Volume => Trigger::Enqueue,
            Self::NewTarget => Trigger::ResetBackoff,
        }
    }
}

impl Publisher {
    pub fn new(
        term: &Term,
        driver: &Driver,
        options: &options::Capacity,
        backoff: Backoff,
        variables: &Variables,
        classes: &Arc<Store<Arc<StorageClass>>>,
        nodes: &Arc<Nodes>,
    ) -> anyhow::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            term: term.clone(),
            driver: driver.clone(),
            api: term.api.with_own_rate(options.rate()?),
            options: options.clone(),
            namespace: variables.capacity_namespace.clone(),
            labels: labels(&driver.name, variables.node.as_deref()),
            classes: PublishedClasses {
                store: classes.clone(),
                driver: driver.name.clone(),
                for_immediate_binding: options.for_immediate_binding,
            },
            nodes: nodes.clone(),
            refresh_queue: Queue::new("csistoragecapacity", "capacity", options.workers, backoff),
            cleanup_queue: Queue::new("csitopology", "topology", 1, backoff),
            started: OnceLock::new(),
            gauges_are_stale: Notify::new(),
        }))
    }

    /// `pod` is given unless the objects are to have no owner.
    pub async fn start(self: &Arc<Self>, pod: Option<&str>) -> anyhow::Result<()> {
        let owner = match pod {
            Some(pod) => Some(self.find_owner(&Key::new(&self.namespace, pod)).await?),
            None => None,
        };
        let objects = Arc::new(self.new_store());
        let inventory =
            Inventory { classes: self.classes.clone(), nodes: self.nodes.clone(), objects: objects.clone() };
        let (driver, namespace, labels) = (self.driver.clone(), self.namespace.clone(), self.labels.clone());
        self.started.get_or_init(|| (inventory, Refresher { driver, namespace, labels, owner }));

        let term = &self.term;
        term.watch(&objects, self, Self::object_changed);
        objects.ready().await;
        self.poll();
        term.work(&self.refresh_queue, self, Self::reconcile_target);
        term.work(&self.cleanup_queue, self, Self::reconcile_obsolete);
        term.retry_on_recovery(&objects, &self.cleanup_queue);
        term.retry_on_recovery(&self.classes.store, &self.cleanup_queue);
        term.retry_on_recovery(&self.nodes.labels, &self.cleanup_queue);
        term.retry_on_recovery(&self.nodes.keys, &self.cleanup_queue);
        let this = self.clone();
        term.every(self.options.poll_interval, move || this.poll());
        term.spawn(self.clone().update_gauges());
        Ok(())
    }

    pub fn segments_changed(&self, SegmentChange { added, removed }: SegmentChange) {
        if let Some(segment) = added {
            self.enqueue(&self.classes.names(), &[segment], Cause::NewTarget);
        }
        if removed.is_some() {
            self.enqueue_cleanup();
        }
    }

    pub fn class_changed(&self, class: &Key) {
        if self.classes.get(class.as_str()).is_some() {
            self.enqueue(std::slice::from_ref(class), &self.nodes.segment_ids(), Cause::NewTarget);
        } else {
            self.enqueue_cleanup();
        }
    }

    /// Refreshes every StorageClass in the segments of a PV's node `affinity`, or if it has none, `class` everywhere.
    pub fn refresh(&self, class: &str, affinity: &[SelectorTerm]) {
        if !affinity.is_empty() {
            self.enqueue(&self.classes.names(), &affinity.iter().map(segment_id).collect::<Vec<_>>(), Cause::Volume);
        } else if self.classes.get(class).is_some() {
            self.enqueue(&[class.into()], &self.nodes.segment_ids(), Cause::Poll);
        }
    }

    async fn find_owner(&self, pod: &Key) -> anyhow::Result<OwnerReference> {
        let (level, mut last_error) = (self.options.owner_level, LastError::default());
        loop {
            match owner::find(&self.term.api, pod, level).await {
                // The owner of the permissions reports a missing one.
                Err(OwnerError::Api(error)) if error.lacks_permission() => {}
                Err(error) if error.is_temporary() => {
                    if last_error.is_new(&error) {
                        tracing::warn!(err = %error, "Cannot find the CSIStorageCapacity objects' owner yet");
                    }
                }
                found => {
                    return found.with_context(|| format!("cannot find the owner {level} steps above the pod {pod}"));
                }
            }
            sleep(STARTUP_RETRY_INTERVAL).await;
        }
    }

    fn new_store(&self) -> Store<CapacityRecord> {
        let labels = self.labels.clone();
        let selector = labels.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(",");
        Informer::selecting(Selector { namespace: self.namespace.clone(), labels: Some(selector), fields: None })
            .served_as(&CsiStorageCapacity::VERSIONS)
            .subscribe(move |object| CapacityRecord::reduce(object, &labels))
            .indexed(CapacityRecord::index_keys)
    }

    /// None until the objects have been listed. The first poll makes up for the changes that come before that.
    fn inventory(&self) -> Option<&Inventory> {
        let (inventory, _) = self.started.get()?;
        (inventory.objects.status() != Status::Loading).then_some(inventory)
    }

    fn poll(&self) {
        self.enqueue(&self.classes.names(), &self.nodes.segment_ids(), Cause::Poll);
        self.enqueue_cleanup();
    }

    fn object_changed(&self, Change { key, old, new }: &Change<CapacityRecord>) {
        let Some(inventory) = self.inventory() else { return };
        let [before, after] = [old, new].map(|record| record.as_ref()?.target.as_ref());
        if let Some(target) = before
            && before != after
            && inventory.wants(target)
        {
            self.refresh_queue.enqueue(&target.0);
        }
        let has_duplicate = after.is_some_and(|target| inventory.objects.lookup(&target.0).len() > 1);
        if new.is_some() && (has_duplicate || !inventory.look_up(key, after).is_wanted()) {
            self.enqueue_cleanup();
        }
        self.gauges_are_stale.notify_one();
    }

    fn enqueue(&self, classes: &[Key], segments: &[Key], cause: Cause) {
        let Some(inventory) = self.inventory() else { return };
        for class in classes {
            for segment in segments {
                let target = Target::new(class.as_str(), segment.as_str());
                if inventory.wants(&target) {
                    self.refresh_queue.trigger(&target.0, cause.trigger(inventory.objects.has_any(&target.0)), None);
                }
            }
        }
        self.gauges_are_stale.notify_one();
    }

    /// It ends any back-off, so that an object which cannot be deleted does not delay the others.
    fn enqueue_cleanup(&self) {
        self.cleanup_queue.enqueue_now(&CLEANUP.into());
        self.gauges_are_stale.notify_one();
    }

    async fn reconcile_target(self: Arc<Self>, key: Key) -> Outcome {
        let Some((inventory, refresher)) = self.started.get() else { return Outcome::Idle };
        match refresher.refresh(&self.api, inventory, &Target(key)).await {
            Ok(()) => Outcome::Idle,
            Err(error) => {
                tracing::warn!(err = %error, "Cannot publish the capacity");
                Outcome::Retry
            }
        }
    }

    async fn reconcile_obsolete(self: Arc<Self>, _: Key) -> Outcome {
        let Some(inventory) = self.inventory() else { return Outcome::Idle };
        // At the default rate a cleanup can take many minutes, and the next leader can finish it.
        let cleanup = Box::pin(cleanup::delete_obsolete(&self.api, inventory));
        self.term.unless_closing(cleanup).await.unwrap_or(Outcome::Idle)
    }

    async fn update_gauges(self: Arc<Self>) {
        let Some(inventory) = self.inventory() else { return };
        let value = |count: usize| u32::try_from(count).unwrap_or(u32::MAX);
        loop {
            let goal = self.classes.names().len() * self.nodes.segment_ids().len();
            let Survey { wanted, obsolete } = inventory.survey();
            gauge!("csistoragecapacities_desired_goal").set(value(goal));
            gauge!("csistoragecapacities_desired_current").set(value(wanted));
            gauge!("csistoragecapacities_obsolete").set(value(obsolete.len()));
            sleep(GAUGE_INTERVAL).await;
            self.gauges_are_stale.notified().await;
        }
    }
}

/// The segment that a term of a PV's node affinity stands for, if the provisioner wrote that term.
fn segment_id(term: &SelectorTerm) -> Key {
    let pairs = term.match_expressions.iter().map(|rule| (rule.key.clone(), rule.values.join(",")));
    Segment::from(pairs.collect::<StringMap>()).id()
}
