//! Which pods use the claims that the driver has refused as in use.
//!
//! Only those claims' namespaces are watched, and only the pods that use them are kept.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use outrigger_common::{
    cluster::{
        Key, Kind, ObjectMeta,
        api::Selector,
        queue::Queue,
        store::{Change, Store},
    },
    controller::Term,
    object,
};
use parking_lot::Mutex;
use serde::Deserialize;
use tokio::sync::oneshot;

#[derive(Deserialize)]
struct Pod {
    metadata: ObjectMeta,
    spec: PodSpec,
}
object!(Pod, Kind::of::<k8s_openapi::api::core::v1::Pod>());

#[derive(Deserialize)]
struct PodSpec {
    #[serde(default)]
    volumes: Vec<PodVolume>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct PodVolume {
    persistent_volume_claim: Option<ClaimSource>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ClaimSource {
    claim_name: String,
}

type Pods = Store<Vec<Key>>;

struct Namespace {
    claims: BTreeSet<Key>,
    /// The claims whose first look at the pods is still to come.
    unchecked: Arc<Mutex<BTreeSet<Key>>>,
    pods: Arc<Pods>,
    _ends_the_watch: oneshot::Sender<()>,
}

pub struct Users {
    term: Term,
    queue: Arc<Queue>,
    namespaces: Mutex<HashMap<String, Namespace>>,
}

impl Users {
    pub fn new(term: &Term, queue: &Arc<Queue>) -> Self {
        Self { term: term.clone(), queue: queue.clone(), namespaces: Mutex::default() }
    }

    /// From now on, wakes `claim` when its last pod goes.
    pub fn follow(&self, claim: &Key) {
        let mut namespaces = self.namespaces.lock();
        if namespaces.get(claim.namespace()).is_some_and(|namespace| namespace.claims.contains(claim)) {
            return;
        }
        let carry_over = |old: Namespace| {
            old.unchecked.lock().extend(old.claims.iter().filter(|claim| old.pods.has_any(claim)).cloned());
            (old.claims, old.unchecked)
        };
        let (mut claims, unchecked) = namespaces.remove(claim.namespace()).map(carry_over).unwrap_or_default();
        claims.insert(claim.clone());
        unchecked.lock().insert(claim.clone());
        namespaces.insert(claim.namespace().into(), self.watch(claim.namespace(), claims, unchecked));
    }

    pub fn forget(&self, claim: &Key) {
        let mut namespaces = self.namespaces.lock();
        if let Some(namespace) = namespaces.get_mut(claim.namespace())
            && namespace.claims.remove(claim)
            && namespace.claims.is_empty()
        {
            namespaces.remove(claim.namespace());
        }
    }

    /// Whether a pod uses a followed claim, or may do so for all that is known yet.
    pub fn has_any(&self, claim: &Key) -> bool {
        let is_used = |it: &Namespace| {
            it.claims.contains(claim) && (it.pods.has_any(claim) || it.unchecked.lock().contains(claim))
        };
        self.namespaces.lock().get(claim.namespace()).is_some_and(is_used)
    }

    fn watch(&self, namespace: &str, claims: BTreeSet<Key>, unchecked: Arc<Mutex<BTreeSet<Key>>>) -> Namespace {
        let wanted = claims.clone();
        let reduce = move |Pod { metadata, spec }| {
            let sources = spec.volumes.into_iter().filter_map(|volume| volume.persistent_volume_claim);
            let used = sources.map(|source| Key::new(&metadata.namespace, &source.claim_name));
            Some(used.filter(|claim| wanted.contains(claim)).collect::<Vec<_>>()).filter(|used| !used.is_empty())
        };
        let fields = Some("status.phase!=Succeeded,status.phase!=Failed".into());
        let pods = Store::new(reduce)
            .indexed(Vec::clone)
            .selecting(Selector { namespace: namespace.into(), fields, ..Selector::default() })
            .if_forbidden("an expansion that was refused as in use is retried without waiting for the pods");
        let (ends_the_watch, ended) = oneshot::channel();
        let namespace = Namespace { claims, unchecked, pods: pods.into(), _ends_the_watch: ends_the_watch };

        let (api, pods, unchecked) = (self.term.api.clone(), namespace.pods.clone(), namespace.unchecked.clone());
        let wake_if_free = {
            let (pods, queue) = (pods.clone(), self.queue.clone());
            move |claim: &Key| {
                if !pods.has_any(claim) {
                    queue.enqueue_now(claim);
                }
            }
        };
        self.term.spawn(async move {
            let on_change = wake_if_free.clone();
            let watch = pods
                .run_informer(&api, move |change: &Change<Vec<Key>>| change.old.iter().flatten().for_each(&on_change));
            // The last pod may have gone between the driver's refusal and the list.
            let first_look = async {
                pods.ready_or_refused().await;
                std::mem::take(&mut *unchecked.lock()).iter().for_each(wake_if_free);
                ended.await
            };
            tokio::select! {
                never = watch => match never {},
                _ = first_look => {}
            }
        });
        namespace
    }
}
