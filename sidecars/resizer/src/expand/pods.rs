//! Watches pods for as long as a claim waits because the driver has refused its volume as in use.
//!
//! Each such claim's namespace gets a watch. A watch holds a stream to the API server, so past [`MAX_NAMESPACES`] one
//! watch of the whole cluster replaces them all, until no claim waits any more.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use k8s_openapi::api::core::v1 as core;
use outrigger_common::{
    cluster::{
        Key, Kind, ObjectMeta,
        api::Selector,
        queue::Queue,
        store::{Change, Informer, Store},
    },
    controller::Term,
    object, tags,
};
use parking_lot::Mutex;
use serde::Deserialize;
use tokio::sync::oneshot;

use super::attempt::PodUse;

const MAX_NAMESPACES: usize = 16;
/// Stands for all namespaces, as in a [`Selector`].
const WHOLE_CLUSTER: &str = "";

#[derive(Default, Deserialize)]
struct Pod {
    metadata: ObjectMeta,
    spec: PodSpec,
}

tags!(Pod { metadata: 1, spec: 2 });
object!(Pod, Kind::of::<core::Pod>(), Accept::Protobuf);

#[derive(Default, Deserialize)]
struct PodSpec {
    #[serde(default)]
    volumes: Vec<PodVolume>,
}

tags!(PodSpec { volumes: 1 });

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct PodVolume {
    persistent_volume_claim: Option<ClaimSource>,
}

tags!(PodVolume {}, inlined(2) { persistent_volume_claim: 10 });

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct ClaimSource {
    claim_name: String,
}

tags!(ClaimSource { claim_name: 1 });

/// The keys of the pod's claims. A pod without any is not cached.
fn claims_of(Pod { metadata, spec }: Pod) -> Option<Vec<Key>> {
    let sources = spec.volumes.into_iter().filter_map(|volume| volume.persistent_volume_claim);
    let claims: Vec<_> = sources.map(|source| Key::new(&metadata.namespace, &source.claim_name)).collect();
    (!claims.is_empty()).then_some(claims)
}

/// An informer, which runs until this is dropped.
struct Watch {
    pods: Arc<Store<Vec<Key>>>,
    _stop: oneshot::Sender<()>,
}

/// The watch of each waiting claim. A watch ends with its last claim.
struct Waiting<W> {
    claims: HashMap<Key, Arc<W>>,
    is_cluster_wide: bool,
}

impl<W> Waiting<W> {
    fn new() -> Self {
        Self { claims: HashMap::new(), is_cluster_wide: false }
    }

    /// Gives the watch that covers `claim`, and the claims that have been moved to it from other watches. `start` opens
    /// a watch for a namespace.
    fn add(&mut self, claim: &Key, start: impl FnOnce(&str) -> W) -> (Arc<W>, Vec<Key>) {
        let shared =
            self.claims.iter().find(|(other, _)| self.is_cluster_wide || other.namespace() == claim.namespace());
        let mut moved = Vec::new();
        let watch = if let Some((_, watch)) = shared {
            watch.clone()
        } else {
            let namespaces: HashSet<_> = self.claims.keys().map(Key::namespace).collect();
            self.is_cluster_wide = namespaces.len() >= MAX_NAMESPACES;
            let watch = Arc::new(start(if self.is_cluster_wide { WHOLE_CLUSTER } else { claim.namespace() }));
            if self.is_cluster_wide {
                for (other, its_watch) in &mut self.claims {
                    *its_watch = watch.clone();
                    moved.push(other.clone());
                }
            }
            watch
        };
        self.claims.insert(claim.clone(), watch.clone());
        (watch, moved)
    }
}

pub struct PodWatches {
    term: Term,
    queue: Arc<Queue>,
    waiting: Arc<Mutex<Waiting<Watch>>>,
}

impl PodWatches {
    pub fn new(term: &Term, queue: &Arc<Queue>) -> Self {
        Self { term: term.clone(), queue: queue.clone(), waiting: Arc::new(Mutex::new(Waiting::new())) }
    }

    /// Finds out whether a pod uses `claim` now. Until [`Self::release`], the end of its last pod enqueues the claim.
    pub async fn sync(&self, claim: &Key) -> PodUse {
        let (watch, moved) = self.waiting.lock().add(claim, |namespace| self.start(namespace));
        // The new watch would not report a pod that ends before its first list.
        for other in &moved {
            self.queue.enqueue(other);
        }
        watch.pods.sync(|pods| pods.has_any(claim)).await.map_or(PodUse::Unknown, PodUse::Known)
    }

    /// Says that `claim` no longer waits for its pods.
    pub fn release(&self, claim: &Key) {
        self.waiting.lock().claims.remove(claim);
    }

    fn start(&self, namespace: &str) -> Watch {
        let fields = Some("status.phase!=Succeeded,status.phase!=Failed".into());
        let informer = Informer::selecting(Selector { namespace: namespace.into(), fields, labels: None });
        let pods = Arc::new(informer.subscribe(claims_of).indexed(Vec::clone));
        self.term.retry_on_recovery(&pods, &self.queue);

        let (store, waiting, queue) = (pods.clone(), self.waiting.clone(), self.queue.clone());
        let enqueue_unused_claims = move |change: &Change<Vec<Key>>| {
            for claim in change.old.iter().flatten() {
                if !store.has_any(claim) && waiting.lock().claims.contains_key(claim) {
                    queue.enqueue_now(claim);
                }
            }
        };
        let (stop, stopped) = oneshot::channel();
        let informer = pods.run_informer(&self.term.api, enqueue_unused_claims);
        self.term.spawn(async move {
            tokio::select! {
                never = informer => match never {},
                _ = stopped => {}
            }
        });
        Watch { pods, _stop: stop }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    /// Here a watch is the namespace that it covers.
    fn add(waiting: &mut Waiting<String>, namespace: usize, name: &str) -> usize {
        waiting.add(&Key::new(&format!("ns{namespace}"), name), str::to_owned).1.len()
    }

    fn watches(waiting: &Waiting<String>) -> Vec<&str> {
        let distinct: BTreeSet<_> = waiting.claims.values().map(|watch| (watch.as_str(), Arc::as_ptr(watch))).collect();
        distinct.into_iter().map(|(namespace, _)| namespace).collect()
    }

    #[test]
    fn one_cluster_wide_watch_replaces_too_many_namespaced_ones_until_no_claim_waits() {
        let mut waiting = Waiting::new();
        for namespace in 0..MAX_NAMESPACES {
            assert_eq!([add(&mut waiting, namespace, "a"), add(&mut waiting, namespace, "b")], [0, 0]);
        }
        assert_eq!(watches(&waiting).len(), MAX_NAMESPACES);
        assert_eq!([add(&mut waiting, 100, "a"), add(&mut waiting, 101, "a")], [2 * MAX_NAMESPACES, 0]);
        assert_eq!(watches(&waiting), [WHOLE_CLUSTER]);
        waiting.claims.clear();
        add(&mut waiting, 0, "a");
        add(&mut waiting, 1, "a");
        assert_eq!(watches(&waiting), ["ns0", "ns1"]);
    }

    #[test]
    fn a_pods_claims_are_read_from_the_fields_of_the_full_type() {
        let source = core::PersistentVolumeClaimVolumeSource { claim_name: "data".into(), read_only: None };
        let volumes =
            vec![core::Volume::default(), core::Volume { persistent_volume_claim: Some(source), ..Default::default() }];
        let mut pod = core::Pod {
            spec: Some(core::PodSpec { volumes: Some(volumes), ..Default::default() }),
            ..Default::default()
        };
        pod.metadata.namespace = Some("ns".into());
        assert_eq!(claims_of(serde_json::from_value(serde_json::json!(pod)).unwrap()), Some(vec!["ns/data".into()]));
    }

    #[test]
    fn a_pods_claims_are_read_from_protobuf() {
        use k8s_pb::{api::core::v1 as core, apimachinery::pkg::apis::meta::v1 as meta};
        let source = core::PersistentVolumeClaimVolumeSource { claim_name: Some("data".into()), read_only: Some(true) };
        let volumes = [None, Some(source)].map(|persistent_volume_claim| core::Volume {
            name: Some("volume".into()),
            volume_source: Some(core::VolumeSource { persistent_volume_claim, ..Default::default() }),
        });
        let pod = core::Pod {
            metadata: Some(meta::ObjectMeta { namespace: Some("ns".into()), ..Default::default() }),
            spec: Some(core::PodSpec { volumes: volumes.into(), ..Default::default() }),
            status: None,
        };
        assert_eq!(claims_of(outrigger_common::testing::from_protobuf(&pod)), Some(vec!["ns/data".into()]));
    }
}
