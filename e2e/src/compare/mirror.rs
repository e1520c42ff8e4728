//! Watches the cluster, sorts its objects by history, and notices when nothing new happens any more.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    fmt::Write,
    pin::pin,
    sync::Arc,
};

use anyhow::{Result, bail};
use futures_util::{StreamExt, future::try_join_all};
use kube::api::WatchEvent;
use parking_lot::Mutex;
use serde_json::Value;

use super::end::Kind;
use crate::api::{Api, text};

/// The fields whose changes are progress. The rest, such as the time of an error, changes with every retry.
const PROGRESS: [&str; 17] = [
    "/metadata/finalizers",
    "/metadata/annotations/volume.kubernetes.io~1selected-node",
    "/metadata/annotations/snapshot.storage.kubernetes.io~1volumesnapshot-being-created",
    "/metadata/annotations/snapshot.storage.kubernetes.io~1volumesnapshot-being-deleted",
    "/metadata/labels/journal.outrigger~1orphan",
    "/spec/persistentVolumeReclaimPolicy",
    "/spec/deletionPolicy",
    "/spec/capacity/storage",
    "/spec/volumeSnapshotRef/uid",
    "/status/phase",
    "/status/capacity/storage",
    "/status/allocatedResourceStatuses/storage",
    "/status/attached",
    "/status/readyToUse",
    "/status/snapshotHandle",
    "/status/boundVolumeSnapshotContentName",
    "/status/boundVolumeGroupSnapshotContentName",
];

/// The objects of one history.
#[derive(Clone, Default)]
pub(super) struct View {
    objects: BTreeMap<(Kind, String), Arc<Value>>,
    /// The last state of each object that has gone.
    pub removed: Vec<(Kind, Arc<Value>)>,
}

impl View {
    pub fn get(&self, kind: Kind, name: &str) -> Option<&Value> {
        self.objects.get(&(kind, name.into())).map(AsRef::as_ref)
    }

    pub fn all(&self, kind: Kind) -> impl Iterator<Item = &Value> {
        self.objects.iter().filter(move |((its, _), _)| *its == kind).map(|(_, object)| object.as_ref())
    }

    pub fn with_uid(&self, kind: Kind, uid: &str) -> Option<&Value> {
        self.all(kind).find(|object| object["metadata"]["uid"] == uid)
    }
}

#[derive(Default)]
pub(super) struct Mirror(Mutex<Seen>);

#[derive(Default)]
struct Seen {
    views: BTreeMap<String, View>,
    /// By namespace, all that was new when it happened.
    traces: BTreeMap<String, Vec<String>>,
    in_this_round: HashSet<String>,
    round: usize,
    news: usize,
    changed: BTreeSet<String>,
}

impl Mirror {
    /// Never ends, unless it fails.
    pub async fn follow(&self, api: &Api) -> Result<()> {
        try_join_all(Kind::OBJECTS.map(|kind| self.follow_kind(api, kind))).await.map(drop)
    }

    async fn follow_kind(&self, api: &Api, kind: Kind) -> Result<()> {
        let path = api.collection(&kind.to_string()).replace(&format!("/namespaces/{}", api.namespace), "");
        let mut version = String::from("0");
        loop {
            let request = http::Request::get(format!("{path}?watch=true&resourceVersion={version}")).body(Vec::new())?;
            let mut events = pin!(api.client.request_events::<Value>(request).await?);
            while let Some(event) = events.next().await {
                let (object, is_gone) = match event? {
                    WatchEvent::Added(object) | WatchEvent::Modified(object) => (object, false),
                    WatchEvent::Deleted(object) => (object, true),
                    WatchEvent::Bookmark(_) => continue,
                    WatchEvent::Error(error) => bail!("the watch of {kind} failed: {error}"),
                };
                version = text(&object["metadata"]["resourceVersion"]).into();
                self.apply(kind, object, is_gone);
            }
        }
    }

    fn apply(&self, kind: Kind, object: Value, is_gone: bool) {
        let namespace = namespace_of(kind, &object).to_owned();
        let name = text(&object["metadata"]["name"]).to_owned();
        let state = if is_gone { " is gone".into() } else { progress_of(&object) };
        self.note(&namespace, format!("{kind} {name} [{}]{state}", text(&object["metadata"]["uid"])));
        let mut seen = self.0.lock();
        seen.changed.insert(namespace.clone());
        let view = seen.views.entry(namespace).or_default();
        if is_gone {
            view.objects.remove(&(kind, name));
            view.removed.push((kind, object.into()));
        } else {
            view.objects.insert((kind, name), object.into());
        }
    }

    /// Counts it as news, unless it has happened in this round already.
    pub fn note(&self, namespace: &str, what: String) {
        let mut seen = self.0.lock();
        let line = format!("{:4}. {what}", seen.round);
        if seen.in_this_round.insert(what) {
            seen.news += 1;
            seen.traces.entry(namespace.into()).or_default().push(line);
        }
    }

    pub fn begin(&self, round: usize) {
        let mut seen = self.0.lock();
        seen.round = round;
        seen.in_this_round.clear();
    }

    pub fn news(&self) -> usize {
        self.0.lock().news
    }

    /// The namespaces whose objects have changed since the last call.
    pub fn take_changed(&self) -> BTreeSet<String> {
        std::mem::take(&mut self.0.lock().changed)
    }

    pub fn view(&self, namespace: &str) -> View {
        self.0.lock().views.get(namespace).cloned().unwrap_or_default()
    }

    pub fn trace(&self, namespace: &str) -> String {
        self.0.lock().traces.get(namespace).map(|lines| lines.join("\n")).unwrap_or_default()
    }
}

fn namespace_of(kind: Kind, object: &Value) -> &str {
    let spec = &object["spec"];
    let name = match kind {
        Kind::PersistentVolume => &spec["csi"]["volumeHandle"],
        Kind::VolumeAttachment => &spec["nodeName"],
        Kind::VolumeSnapshotContent => &spec["volumeSnapshotRef"]["namespace"],
        Kind::VolumeGroupSnapshotContent => &spec["volumeGroupSnapshotRef"]["namespace"],
        _ => &object["metadata"]["namespace"],
    };
    text(name).split('.').next().unwrap_or_default()
}

fn progress_of(object: &Value) -> String {
    let mut words = String::from(if is_deleted(object) { " deleted" } else { "" });
    for pointer in PROGRESS {
        if let Some(value) = object.pointer(pointer) {
            let _ = write!(words, " {}={value}", pointer.rsplit(['/', '1']).next().unwrap_or_default());
        }
    }
    words
}

pub(super) fn is_deleted(object: &Value) -> bool {
    object["metadata"]["deletionTimestamp"].is_string()
}
