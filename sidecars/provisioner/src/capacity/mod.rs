//! Publishes one CSIStorageCapacity object for each class in each topology segment.

mod objects;
mod owner;

use std::{
    collections::HashMap,
    sync::{Arc, OnceLock},
    time::Duration,
};

use metrics::gauge;
use outrigger_common::{
    cluster::{
        Key, Kind, StringMap,
        api::{Api, Selector, Subresource},
        queue::{Outcome, Queue, Trigger},
        store::{Change, Store},
    },
    controller::{Driver, Term},
    driver::Origin,
    retry::Backoff,
    storage::{SelectorTerm, StorageClass},
    text,
};
use outrigger_proto::csi::GetCapacityRequest;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::Notify;

use self::objects::{CAPACITY, Published, Sizes};
use crate::{
    intent::topology::Segment,
    nodes::Nodes,
    options::{self, Environment},
};

const GAUGE_INTERVAL: Duration = Duration::from_millis(250);

pub struct Publisher {
    term: Term,
    driver: Driver,
    /// With the capacity objects' own budget.
    api: Api,
    options: options::Capacity,
    namespace: String,
    labels: StringMap,
    classes: Arc<Store<Arc<StorageClass>>>,
    nodes: Arc<Nodes>,
    is_local: bool,
    items: Arc<Queue>,
    node_queue: Arc<Queue>,
    census: Mutex<Census>,
    site: OnceLock<Site>,
    counts_changed: Notify,
}

/// What is known only once the API server has been asked.
struct Site {
    kind: Kind,
    owner: Option<Value>,
    objects: Arc<Store<Published>>,
}

#[derive(Default)]
struct Census {
    by_node: HashMap<Key, String>,
    /// Each segment by its text, with the number of its nodes.
    segments: HashMap<String, (Segment, usize)>,
}

impl Publisher {
    pub fn new(
        term: &Term,
        driver: &Driver,
        options: &options::Capacity,
        backoff: Backoff,
        environment: &Environment,
        classes: &Arc<Store<Arc<StorageClass>>>,
        nodes: &Arc<Nodes>,
    ) -> anyhow::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            term: term.clone(),
            driver: driver.clone(),
            api: term.api.with_own_rate(options.rate()?).if_forbidden("capacity is not published"),
            options: options.clone(),
            namespace: environment.capacity_namespace.clone(),
            labels: objects::labels(&driver.name, environment.node.as_deref()),
            classes: classes.clone(),
            nodes: nodes.clone(),
            is_local: environment.node.is_some(),
            items: Queue::new("csistoragecapacity", "capacity", options.workers, backoff),
            node_queue: Queue::new("csitopology", "topology", 1, backoff),
            census: Mutex::default(),
            site: OnceLock::new(),
            counts_changed: Notify::new(),
        }))
    }

    pub async fn start(self: &Arc<Self>, pod: Option<&str>) -> anyhow::Result<()> {
        let term = &self.term;
        let owner = match pod {
            Some(pod) => Some(owner::find(&term.api, &self.namespace, pod, self.options.owner_level).await?),
            None => None,
        };
        let is_beta = term.api.serves(CAPACITY).await.is_ok_and(|is_served| !is_served);
        let kind = if is_beta { Kind { api_version: "storage.k8s.io/v1beta1", ..CAPACITY } } else { CAPACITY };
        let labels = self.labels.clone();
        let selector = labels.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(",");
        let objects = Store::new(move |object| Published::from(object, &labels))
            .served_as(kind)
            .indexed(|published| vec![published.item.clone()])
            .selecting(Selector { namespace: self.namespace.clone(), labels: Some(selector), ..Selector::default() })
            .if_forbidden("capacity is not published");
        let objects = &self.site.get_or_init(|| Site { kind, owner, objects: objects.into() }).objects;

        // An object is deleted for want of a segment, so all segments must be known first.
        if !self.is_local {
            tokio::join!(self.nodes.labels.ready(), self.nodes.keys.ready());
        }
        self.nodes.names().iter().for_each(|node| drop(self.count(node)));
        term.watch(objects, self, Self::object_changed);
        objects.ready().await;
        self.poll();
        term.work(&self.node_queue, self, Self::settle_node);
        term.work(&self.items, self, Self::settle_item);
        let this = self.clone();
        term.every(self.options.poll_interval, move || this.poll());
        term.spawn(self.clone().report());
        Ok(())
    }

    pub fn node_changed(&self, node: &Key) {
        self.node_queue.enqueue_now(node);
    }

    pub fn class_changed(&self, class: &Key) {
        if self.site.get().is_some() {
            self.trigger(std::slice::from_ref(class), &self.segments(), Trigger::Resync);
        }
    }

    pub fn refresh(&self, class: &str, affinity: &[SelectorTerm]) {
        let text = |term: &SelectorTerm| {
            let pairs = term.match_expressions.iter().map(|rule| (rule.key.clone(), rule.values.join(",")));
            Segment::from(pairs.collect::<StringMap>()).to_string()
        };
        if !affinity.is_empty() {
            self.trigger(&self.class_names(), &affinity.iter().map(text).collect::<Vec<_>>(), Trigger::Enqueue);
        } else if self.class(class).is_some() {
            self.trigger(&[class.into()], &self.segments(), Trigger::Resync);
        }
    }

    fn poll(&self) {
        self.trigger(&self.class_names(), &self.segments(), Trigger::Resync);
    }

    /// An object that is missing goes before any refresh.
    fn trigger(&self, classes: &[Key], segments: &[String], trigger: Trigger) {
        for item in
            classes.iter().flat_map(|class| segments.iter().map(|segment| objects::item(class.as_str(), segment)))
        {
            match (self.wanted(&item).is_some(), self.site.get().is_some_and(|site| site.objects.has_any(&item))) {
                (true, true) => self.items.trigger(&item, trigger, None),
                (true, false) | (false, true) => self.items.trigger(&item, trigger.max(Trigger::Enqueue), None),
                (false, false) => {}
            }
        }
        self.counts_changed.notify_one();
    }

    fn object_changed(&self, Change { old, new, .. }: &Change<Published>) {
        for Published { item, .. } in old.iter().chain(new) {
            let count = self.site.get().map_or(0, |site| site.objects.lookup(item).len());
            if count != usize::from(self.wanted(item).is_some()) {
                self.items.enqueue(item);
            }
        }
        self.counts_changed.notify_one();
    }

    fn is_published(&self, class: &StorageClass) -> bool {
        class.provisioner == *self.driver.name && (class.waits_for_consumer() || self.options.for_immediate_binding)
    }

    fn class(&self, name: &str) -> Option<Arc<StorageClass>> {
        self.classes.get(name).filter(|class| self.is_published(class))
    }

    fn class_names(&self) -> Vec<Key> {
        self.classes.collect(|name, class| self.is_published(class).then(|| name.clone()))
    }

    fn segments(&self) -> Vec<String> {
        self.census.lock().segments.keys().cloned().collect()
    }

    fn wanted(&self, item: &Key) -> Option<(Arc<StorageClass>, Segment)> {
        let (class, segment) = item.as_str().split_once('/')?;
        Some((self.class(class)?, self.census.lock().segments.get(segment)?.0.clone()))
    }

    /// Counts a node in the segment that it is in now, and gives the segments that came or went by that.
    fn count(&self, node: &Key) -> Vec<String> {
        let Census { by_node, segments } = &mut *self.census.lock();
        let (before, mut changed) = (by_node.remove(node), Vec::new());
        if let Ok(segment) = self.nodes.segment(node.as_str()) {
            let text = segment.to_string();
            let (_, members) = segments.entry(text.clone()).or_insert((segment, 0));
            *members += 1;
            changed.extend((*members == 1).then(|| text.clone()));
            by_node.insert(node.clone(), text);
        }
        match before.and_then(|text| segments.remove_entry(&text)) {
            Some((text, (segment, members @ 2..))) => drop(segments.insert(text, (segment, members - 1))),
            last => changed.extend(last.map(|(text, _)| text)),
        }
        changed
    }

    #[expect(clippy::unused_async, reason = "a queue runs futures")]
    async fn settle_node(self: Arc<Self>, node: Key) -> Outcome {
        self.trigger(&self.class_names(), &self.count(&node), Trigger::ResetBackoff);
        Outcome::Idle
    }

    async fn settle_item(self: Arc<Self>, item: Key) -> Outcome {
        let Some(site) = self.site.get() else { return Outcome::Idle };
        self.publish(site, &item).await.map_or_else(
            |error| {
                tracing::warn!(err = text::with_causes(&*error), "Cannot publish the capacity");
                Outcome::Retry
            },
            |()| Outcome::Idle,
        )
    }

    async fn publish(&self, site: &Site, item: &Key) -> anyhow::Result<()> {
        let wanted = self.wanted(item);
        let mut existing =
            site.objects.lookup(item).into_iter().filter_map(|key| Some((site.objects.versioned(key.as_str())?, key)));
        let kept = wanted.as_ref().and_then(|_| existing.next());
        for (surplus, key) in existing.collect::<Vec<_>>() {
            site.objects.delete(&self.api, &key, &surplus.record.uid, None).await?;
        }
        let Some((class, segment)) = wanted else { return Ok(()) };

        let request = GetCapacityRequest {
            parameters: class.parameters.clone(),
            accessible_topology: Some(segment.to_csi()),
            ..Default::default()
        };
        let (sizes, owner) = (Sizes::from(self.driver.call(Origin::Native, request).await?), site.owner.as_ref());
        match kept {
            Some((kept, _)) if kept.record.is_current(sizes, owner) => {}
            Some((_, key)) => {
                let update = |object: &mut Value| {
                    objects::fill(object, sizes, owner);
                    true
                };
                site.objects.send(&key, self.api.edit(site.kind, &key, Subresource::None, update)).await?;
            }
            None => {
                let mut object = objects::blank(site.kind, &self.labels, &class.metadata.name, &segment);
                objects::fill(&mut object, sizes, owner);
                site.objects.create(&self.api, &self.namespace, &object).await?;
            }
        }
        Ok(())
    }

    async fn report(self: Arc<Self>) {
        while let Some(site) = self.site.get() {
            let mut items = site.objects.collect(|_, published| Some(published.item.clone()));
            let existing = items.len();
            items.sort_unstable();
            items.dedup();
            let current = items.iter().filter(|item| self.wanted(item).is_some()).count();
            let goal = self.class_names().len() * self.census.lock().segments.len();
            for (name, count) in
                [("desired_goal", goal), ("desired_current", current), ("obsolete", existing - current)]
            {
                gauge!(format!("csistoragecapacities_{name}")).set(u32::try_from(count).unwrap_or(u32::MAX));
            }
            tokio::time::sleep(GAUGE_INTERVAL).await;
            self.counts_changed.notified().await;
        }
    }
}
