//! Finds the one thing that blocks an object. No I/O: what has not been read is noted in the [`View`].

mod attachment;
mod blocker;
pub mod cause;
mod claim;
pub mod controller;
pub mod finalizer;
mod orphan;
mod pod;
mod provisioning;
mod resizing;
mod snapshot;
#[cfg(test)]
pub mod tests;
mod volume;

pub use self::{blocker::Blocker, orphan::delete_command, provisioning::driver_of};
use crate::{
    cluster::{Attachment, Claim, Content, Lookup, Meta, Pod, Snapshot, View, Volume},
    name::{Name, Resource},
};

/// What keeps the object itself from the state that it asks for.
pub fn of_object(view: &mut View, Name { resource, key }: &Name) -> Option<Blocker> {
    match resource {
        Resource::Pod => view.get(key).found().and_then(|it| pod::diagnose(view, key, it)),
        Resource::Claim => view.get(key).found().and_then(|it| claim::diagnose(view, key, it)),
        Resource::Volume => match view.get(key) {
            Lookup::Found(found) => volume::diagnose(view, key, found),
            Lookup::Absent => volume::unfinished(view, key),
            Lookup::Unknown => None,
        },
        Resource::Attachment => view.get(key).found().and_then(|it| attachment::diagnose(view, key, it)),
        Resource::Snapshot => view.get(key).found().and_then(|it| snapshot::diagnose(view, key, it)),
        Resource::Content => view.get(key).found().and_then(|it| snapshot::diagnose_content(view, key, it)),
        _ => None,
    }
}

/// What blocks the object, or else the worst of what blocks its dependencies.
pub fn diagnose(view: &mut View, name: &Name) -> Option<Blocker> {
    of_object(view, name)
        .or_else(|| blocker::worst(dependencies(view, name).iter().filter_map(|it| diagnose(view, it))))
}

/// A pod depends on its claims, a claim on its PV, a PV on its attachments, and a snapshot on its content.
pub fn dependencies(view: &mut View, Name { resource, key }: &Name) -> Vec<Name> {
    let (resource, keys): (_, Vec<_>) = match resource {
        Resource::Pod => {
            (Resource::Claim, view.get::<Pod>(key).found().into_iter().flat_map(|it| &it.claims).collect())
        }
        Resource::Claim => {
            (Resource::Volume, view.get::<Claim>(key).found().into_iter().flat_map(|it| &it.volume).collect())
        }
        Resource::Volume => {
            (Resource::Attachment, view.referring::<Attachment>(key, "").into_iter().flatten().map(|it| it.0).collect())
        }
        Resource::Snapshot => {
            (Resource::Content, view.get::<Snapshot>(key).found().into_iter().flat_map(|it| &it.content).collect())
        }
        _ => return Vec::new(),
    };
    keys.into_iter().map(|key| resource.named(key)).collect()
}

/// None unless the object exists, and is of a kind that can be diagnosed.
pub fn meta<'a>(view: &mut View<'a>, Name { resource, key }: &Name) -> Option<&'a Meta> {
    Some(match resource {
        Resource::Pod => &view.get::<Pod>(key).found()?.meta,
        Resource::Claim => &view.get::<Claim>(key).found()?.meta,
        Resource::Volume => &view.get::<Volume>(key).found()?.meta,
        Resource::Attachment => &view.get::<Attachment>(key).found()?.meta,
        Resource::Snapshot => &view.get::<Snapshot>(key).found()?.meta,
        Resource::Content => &view.get::<Content>(key).found()?.meta,
        _ => return None,
    })
}
