//! `stuck`: all that is stuck, oldest first, grouped by cause.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use outrigger_common::cluster::{Key, api::Api};
use serde::{Serialize, Serializer};

use crate::{
    cluster::{Attachment, Claim, Cluster, Content, Loader, Pod, Read, Snapshot, Unread, View, Volume},
    diagnosis::{self, Blocker, cause::Cause},
    name::{Name, Resource},
    terminal::{BAD, DOUBTFUL, GOOD, Terminal, Verdict, age, counted},
};

const LISTED: [Resource; 5] =
    [Resource::Claim, Resource::Volume, Resource::Attachment, Resource::Snapshot, Resource::Content];

/// The objects that one cause blocks. Their blockers are worked out again for printing, as there may be 100,000.
struct Group {
    cause: &'static Cause,
    objects: Vec<(Option<Timestamp>, Name)>,
}

/// The objects that may be stuck. One without a namespace counts in that of its claim or its snapshot.
fn candidates<'a>(cluster: &'a Cluster, namespace: &'a str) -> impl Iterator<Item = Name> + 'a {
    let is_in =
        move |owner: Option<&Key>| namespace.is_empty() || owner.is_some_and(|key| key.namespace() == namespace);
    let claim_of = |volume: &Key| cluster.all::<Volume>().get(volume)?.claim.as_ref();
    // Only these Pods have all been listed. Others are known only where a diagnosis happened to need them.
    let pods = cluster.all::<Pod>().iter().filter(|(_, pod)| pod.may_be_stuck());
    let pods = pods.map(|(key, _)| (Resource::Pod, key, Some(key)));
    let claims = cluster.all::<Claim>().keys().map(|key| (Resource::Claim, key, Some(key)));
    let volumes = cluster.all::<Volume>().iter().map(|(key, it)| (Resource::Volume, key, it.claim.as_ref()));
    let unfinished = cluster.unfinished_volumes().keys().filter(|key| !cluster.all::<Volume>().contains_key(*key));
    let volumes = volumes.chain(unfinished.map(|key| (Resource::Volume, key, None)));
    let attachments = cluster.all::<Attachment>().iter();
    let attachments =
        attachments.map(move |(key, it)| (Resource::Attachment, key, it.volume.as_ref().and_then(claim_of)));
    let snapshots = cluster.all::<Snapshot>().keys().map(|key| (Resource::Snapshot, key, Some(key)));
    let contents = cluster.all::<Content>().iter().map(|(key, it)| (Resource::Content, key, Some(&it.snapshot)));
    let all = pods.chain(claims).chain(volumes).chain(attachments).chain(snapshots).chain(contents);
    all.filter(move |(.., owner)| is_in(*owner)).map(|(resource, key, _)| resource.named(key))
}

fn groups(view: &mut View, namespace: &str, patience: Duration) -> Vec<Group> {
    view.has_read(Read::TroubledPods(namespace.into()));
    for resource in LISTED {
        view.has_listed(resource, if resource.kind().namespaced { namespace } else { "" });
    }
    if namespace.is_empty() {
        view.has_listed(Resource::Event, "default");
    }
    view.wanted.extend(view.cluster.failed_objects().cloned());
    let mut groups = BTreeMap::new();
    for name in candidates(view.cluster, namespace) {
        let now = view.now;
        if let Some(Blocker { cause, since, .. }) =
            diagnosis::of_object(view, &name).filter(|it| it.is_stuck(now, patience))
        {
            groups.entry(cause.id).or_insert_with(|| Group { cause, objects: Vec::new() }).objects.push((since, name));
        }
    }
    let mut groups: Vec<_> = groups.into_values().collect();
    let oldest_first = |since: Option<Timestamp>| since.unwrap_or(Timestamp::MAX);
    groups.iter_mut().for_each(|group| group.objects.sort_by_key(|(since, _)| oldest_first(*since)));
    groups.sort_by_key(|group| group.objects.first().map(|(since, _)| oldest_first(*since)));
    groups
}

impl Group {
    fn blockers<'a>(&'a self, loader: &'a Loader) -> impl Iterator<Item = (&'a Name, Blocker)> {
        self.objects.iter().filter_map(|(_, name)| Some((name, diagnosis::of_object(&mut loader.view(), name)?)))
    }
}

pub async fn run(api: Api, namespace: &str, patience: Duration, out: &mut Terminal) -> Verdict {
    let mut loader = Loader::new(api);
    let (groups, unread) = loader.answer(|view| groups(view, namespace, patience)).await;
    let verdict = Verdict::of(!groups.is_empty(), !unread.is_empty());
    if out.wants_json {
        let stuck = Objects { groups: &groups, loader: &loader, cluster_flags: out.cluster_flags.clone() };
        out.json(&Report { verdict, stuck, unread: &unread });
        return verdict;
    }
    for group in &groups {
        out.styled(BAD, format_args!("{} ({})", group.cause.title, group.objects.len()));
        out.table("  ", || {
            group.blockers(&loader).map(|(name, blocker)| {
                let error = blocker.last_error.map_or(String::new(), |error| format!(" Last error: {error}"));
                [
                    blocker.since.map_or("?".into(), |since| age(since, loader.now)),
                    name.to_string(),
                    blocker.detail + &error,
                ]
            })
        });
        out.line(format_args!("  Remedy: {}", group.cause.remedy));
        out.line("");
    }
    unread.iter().for_each(|unread| out.styled(DOUBTFUL, unread));
    let scope = if namespace.is_empty() { "the cluster".into() } else { format!("the namespace {namespace}") };
    let count = counted(groups.iter().map(|group| group.objects.len()).sum(), "stuck object");
    match verdict {
        Verdict::Ok => out.styled(GOOD, format_args!("Nothing is stuck in {scope}.")),
        Verdict::Problem => out.line(format_args!("{count} in {scope}. `kubectl outrigger why KIND/NAME` tells more.")),
        Verdict::Unknown => out.styled(DOUBTFUL, format_args!("Cannot tell whether anything is stuck in {scope}.")),
    }
    verdict
}

#[derive(Serialize)]
struct Report<'a> {
    verdict: Verdict,
    stuck: Objects<'a>,
    unread: &'a [Unread],
}

struct Objects<'a> {
    groups: &'a [Group],
    loader: &'a Loader,
    cluster_flags: String,
}

impl Serialize for Objects<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        struct Item<'a> {
            object: &'a Name,
            #[serde(flatten)]
            blocker: Blocker,
        }
        let blockers = self.groups.iter().flat_map(|group| group.blockers(self.loader));
        serializer.collect_seq(
            blockers.map(|(object, blocker)| Item { object, blocker: blocker.with_command_flags(&self.cluster_flags) }),
        )
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::diagnosis::tests::fixtures::{NOW, World, ago, deleted};

    #[test]
    fn objects_are_grouped_by_cause_oldest_first_within_their_namespace() {
        let claim = |namespace, minutes, class| json!({"metadata": {"namespace": namespace, "creationTimestamp": ago(minutes)}, "spec": {"storageClassName": class}});
        let cluster = World::running()
            .with("PersistentVolumeClaim", "a", claim("ns", 5, "none"))
            .with("PersistentVolumeClaim", "b", claim("other", 9, "none"))
            .with("PersistentVolumeClaim", "c", claim("ns", 7, "fast"))
            .with("PersistentVolumeClaim", "young", claim("ns", 1, "fast"))
            .with("VolumeAttachment", "va", json!({"status": {"attached": false, "attachError": {"message": "no"}}}))
            .cluster();
        for (namespace, expected) in [
            ("", "AttachFailed va; ClassMissing other/b ns/a; Unanswered ns/c"),
            ("ns", "AttachFailed va; Unanswered ns/c; ClassMissing ns/a"),
            ("other", "ClassMissing other/b"),
        ] {
            let groups = groups(&mut View::new(&cluster, NOW), namespace, Duration::from_mins(2));
            let keys =
                |group: &Group| group.objects.iter().map(|(_, name)| name.key.as_str()).collect::<Vec<_>>().join(" ");
            let shown: Vec<_> = groups.iter().map(|group| format!("{} {}", group.cause.id, keys(group))).collect();
            assert_eq!(shown.join("; "), expected);
        }
    }

    #[test]
    fn a_running_pod_and_a_pv_that_was_never_written_can_be_stuck_too() {
        let crashed = json!({"name": "c", "ready": false, "state": {"terminated": {"exitCode": 1}}});
        let sidecar = json!({
            "spec": {"containers": [{"name": "c", "image": "csi-snapshotter"}]},
            "status": {"containerStatuses": [crashed]},
        });
        let cluster = World::running()
            .pod("driver", Some("node"), "Running")
            .with("Pod", "driver", sidecar)
            .pod("leaving", Some("node"), "Running")
            .with("Pod", "leaving", deleted(&["example.com/backup"]))
            .warning("lost", "UnfinishedVolume", "delete it by hand", 1)
            .cluster();
        let groups = groups(&mut View::new(&cluster, NOW), "", Duration::ZERO);
        let mut found: Vec<_> = groups.iter().map(|it| (it.cause.id, it.objects[0].1.key.as_str())).collect();
        found.sort_unstable();
        assert_eq!(found, [("Finalizer", "ns/leaving"), ("SidecarExits", "ns/driver"), ("UnfinishedVolume", "lost")]);
    }
}
