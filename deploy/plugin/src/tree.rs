//! The small tree of an object's related objects, with the leaders of their drivers. No I/O.

use std::collections::BTreeSet;

use outrigger_common::{
    cluster::Key,
    storage::{Phase, StorageClass},
};
use serde::Serialize;

use crate::{
    cluster::{Attachment, Claim, ClaimState, Content, Node, Pod, Read, Snapshot, View, Volume},
    diagnosis::{
        self,
        controller::{self, Role},
    },
    name::{Name, Resource},
    terminal::age,
};

/// A shared volume may have hundreds of pods and attachments.
const MAX_CHILDREN: usize = 10;

#[derive(Serialize)]
pub struct Tree {
    #[serde(flatten)]
    name: Name,
    state: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    related: Vec<Tree>,
    /// How many related objects are left out.
    #[serde(skip_serializing_if = "Option::is_none")]
    more: Option<usize>,
}

#[derive(Default)]
struct Builder {
    seen: BTreeSet<Name>,
    drivers: BTreeSet<String>,
}

impl Tree {
    pub fn of(view: &mut View, name: &Name) -> Self {
        let mut builder = Builder::default();
        let mut tree = builder.tree(view, name);
        let roles = builder.drivers.iter().flat_map(|driver| Role::OF_DRIVER.map(|role| (role, driver.as_str())));
        let has_snapshot = builder.seen.iter().any(|name| name.resource == Resource::Snapshot);
        for (role, driver) in roles.chain(has_snapshot.then_some((Role::SnapshotController, ""))) {
            let Some((key, lease)) = controller::lease(view, role, driver) else { continue };
            let state = match (lease.is_held(view.now), lease.holder.as_str()) {
                (true, holder) => format!("{holder} leads as {}", role.name()),
                (false, "") => format!("no {} leads", role.name()),
                (false, holder) => {
                    format!("no {} leads; {holder} did until {} ago", role.name(), age(lease.expires, view.now))
                }
            };
            tree.related.push(Self { name: Resource::Lease.named(key), state, related: Vec::new(), more: None });
        }
        tree
    }

    pub fn lines(&self) -> Vec<String> {
        let mut lines = vec![format!("{}: {}", self.name, self.state)];
        let more = self.more.map(|count| vec![format!("and {count} more")]);
        let children: Vec<_> = self.related.iter().map(Self::lines).chain(more).collect();
        for (number, child) in children.iter().enumerate() {
            let (first, rest) = if number + 1 == children.len() { ("└─ ", "   ") } else { ("├─ ", "│  ") };
            lines.extend(
                child.iter().enumerate().map(|(at, line)| format!("{}{line}", if at == 0 { first } else { rest })),
            );
        }
        lines
    }
}

impl Builder {
    fn tree(&mut self, view: &mut View, name: &Name) -> Tree {
        let is_root = self.seen.is_empty();
        self.seen.insert(name.clone());
        let mut related = Vec::new();
        let mut state = match self.describe(view, name, &mut related) {
            Some(state) => state,
            None if view.has_read(Read::Object(name.clone())) => "does not exist".into(),
            None => "cannot be read".into(),
        };
        if diagnosis::meta(view, name).is_some_and(|meta| meta.deletion.is_some()) {
            state += ", being deleted";
        }
        // Another pod's other claims have no bearing on this volume.
        if is_root || name.resource != Resource::Pod {
            related.splice(0..0, diagnosis::dependencies(view, name));
        }
        related.retain(|name| self.seen.insert(name.clone()));
        let more = related.len().checked_sub(MAX_CHILDREN).filter(|count| *count > 0);
        let related = related.iter().take(MAX_CHILDREN).map(|name| self.tree(view, name)).collect();
        Tree { name: name.clone(), state, related, more }
    }

    /// The object's state in a few words. Adds the related objects other than its dependencies.
    fn describe(&mut self, view: &mut View, name: &Name, related: &mut Vec<Name>) -> Option<String> {
        let key = &name.key;
        let mut relate = |resource: Resource, key: &str| related.push(resource.named(&Key::from(key)));
        Some(match name.resource {
            Resource::Pod => {
                let pod = view.get::<Pod>(key).found()?;
                format!("{} on {}", pod.phase, pod.node.as_ref().map_or("no node", |node| node.as_str()))
            }
            Resource::Claim => {
                let claim = view.get::<Claim>(key).found()?;
                let pods = view.referring::<Pod>(key, key.namespace()).unwrap_or_default();
                claim.request().and_then(|it| it.class.as_ref()).inspect(|class| relate(Resource::Class, class));
                claim.source().inspect(|source| relate(source.resource, source.key.as_str()));
                pods.iter().for_each(|(pod, _)| relate(Resource::Pod, pod.as_str()));
                match &claim.state {
                    ClaimState::Unbound(_) => format!("not bound, asks for {}", claim.requested),
                    ClaimState::Changing(change) if claim.requested > change.capacity => {
                        format!("Bound, {}, asks for {}", change.capacity, claim.requested)
                    }
                    ClaimState::Bound | ClaimState::Changing(_) => format!("Bound, {}", claim.requested),
                }
            }
            Resource::Volume => {
                let volume = view.get::<Volume>(key).found()?;
                self.drivers.extend(volume.driver.as_deref().cloned());
                // A claim that has the name of a released PV's claim is another one.
                let claim = volume.claim.as_ref().filter(|_| volume.phase == Phase::Bound);
                claim.inspect(|claim| relate(Resource::Claim, claim.as_str()));
                let phase = match volume.phase {
                    Phase::Failed => "Failed".into(),
                    Phase::Other => "not bound".into(),
                    phase => format!("{phase:?}"),
                };
                let source =
                    volume.driver.as_ref().map_or("no CSI volume".into(), |it| format!("{} of {it}", volume.handle));
                format!("{phase}, policy {:?}, {source}", volume.policy)
            }
            Resource::Attachment => {
                let attachment = view.get::<Attachment>(key).found()?;
                self.drivers.insert(attachment.driver.to_string());
                relate(Resource::Node, &attachment.node);
                attachment.volume.as_ref().inspect(|volume| relate(Resource::Volume, volume.as_str()));
                format!("{}attached to {}", if attachment.is_attached { "" } else { "not " }, attachment.node)
            }
            Resource::Snapshot => {
                let snapshot = view.get::<Snapshot>(key).found()?;
                let source = snapshot.claim.as_ref().filter(|_| !snapshot.is_ready);
                source.inspect(|claim| relate(Resource::Claim, claim.as_str()));
                readiness(snapshot.is_ready)
            }
            Resource::Content => {
                let content = view.get::<Content>(key).found()?;
                self.drivers.insert(content.driver.to_string());
                relate(Resource::Snapshot, content.snapshot.as_str());
                readiness(content.is_ready)
            }
            Resource::Class => {
                let class = view.get::<StorageClass>(key).found()?;
                self.drivers.insert(diagnosis::driver_of(class).into());
                format!("provisioner {}", class.provisioner)
            }
            Resource::Node => readiness(view.get::<Node>(key).found()?.not_ready_since.is_none()),
            _ => return None,
        })
    }
}

fn readiness(is_ready: bool) -> String {
    if is_ready { "ready" } else { "not ready" }.into()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::diagnosis::tests::fixtures::{NOW, World};

    #[test]
    fn each_related_object_is_shown_once() {
        let cluster = World::running().without("Node").cluster();
        let tree = Tree::of(&mut View::new(&cluster, NOW), &Resource::Pod.named(&"ns/web".into()));
        let expected = [
            "Pod ns/web: Running on n1",
            "├─ PersistentVolumeClaim ns/data: Bound, 1Gi",
            "│  └─ PersistentVolume pv: Bound, policy Delete, vol-1 of disk.test",
            "│     └─ VolumeAttachment va: attached to n1",
            "│        └─ Node n1: does not exist",
            "└─ Lease system/disk-test: controller-0 leads as provisioner",
        ];
        assert_eq!(tree.lines(), expected);
    }
}
