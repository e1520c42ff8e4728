//! The steps that lead to a dynamic snapshot's content.

use std::{
    ops::ControlFlow::{Break, Continue},
    sync::Arc,
};

use k8s_openapi::api::core::v1 as core;
use outrigger_common::{
    cluster::{Key, events::ObjectReference, secrets::SecretRef},
    snapshot::{
        DeletionPolicy, SnapshotClass,
        names::{ContentNames, MANAGED_BY, finalizer},
    },
    text::with_causes,
};
use serde_json::{Value, json};

use super::{
    claim,
    sources::{self, SourceVolume},
    status,
    step::{Event, Report, Request, Step},
    view::{Flow, View},
};
use crate::{
    family::{CLAIM_FINALIZER_REFUSED, Family},
    records::{Record, Snapshot, Source, index},
    resource::Resource,
};

pub fn next(view: &View, snapshot: &Snapshot) -> Flow<Step> {
    let (words, target) = (snapshot.words(), snapshot.content_target());
    let failed = Report::status(words.reasons.creation_failed);
    let class = match &snapshot.class {
        Some(name) => named_class(view, snapshot, name)?,
        None => default_class(view, snapshot)?,
    };
    let refuse = |report, cause: &str| {
        set_finalizers_and_class(snapshot, None, Some(&class))?;
        Continue(fail(view, snapshot, report, &format!("Cannot create the {}Content: {cause}", words.kind))?)
    };
    let volumes = match sources::find(view, snapshot)? {
        Ok(volumes) => volumes,
        Err(unusable) if unusable.is_of_wrong_kind && snapshot.family == Family::Group => {
            return refuse(failed.and_event(words.reasons.create_refused), &unusable.cause);
        }
        Err(unusable) => return refuse(failed, &unusable.cause),
    };
    let foreign = volumes.iter().find(|volume| snapshot.family == Family::Group && *volume.driver != class.driver);
    if let Some(SourceVolume { claim, driver, .. }) = foreign {
        let cause = format!("the claim {} belongs to the driver {driver}, not {}", claim.meta.key, class.driver);
        return refuse(failed.and_event(words.reasons.create_refused), &cause);
    }
    let secret = match words.secret_use.resolve(&class.parameters, target.key.as_str(), Some(&snapshot.meta.key)) {
        Ok(secret) => secret,
        Err(error) => return refuse(failed, &with_causes(&*error)),
    };

    // The snapshot and its claim get their finalizers first, so that neither can go while the content is being made.
    set_finalizers_and_class(snapshot, Some(class.deletion_policy), Some(&class))?;
    view.fresh(&snapshot.target())?;
    if let ([volume], Family::Single) = (&*volumes, snapshot.family) {
        claim::set_finalizer(&volume.claim, true, failed.and_event(CLAIM_FINALIZER_REFUSED))?;
    }

    let mut content = new_content(view, snapshot, &class, &volumes);
    annotate_secret(&mut content, &words.content, secret.as_ref());
    let mut events =
        vec![Event::normal(words.reasons.creating, format!("Waiting for the driver to take {}", snapshot.meta.key))];
    if let ([volume], Family::Single, true) = (&*volumes, snapshot.family, view.settings.is_distributed) {
        match node_of(view, volume)? {
            Ok(Some(node)) => content["metadata"]["labels"][MANAGED_BY] = node.as_str().into(),
            Ok(None) => {}
            Err(warning) => events.push(warning),
        }
    }
    let if_refused = failed.and_event(words.reasons.create_refused);
    Continue(Step::write(target, Request::Create(content), if_refused).with_events(events))
}

/// Stores the snapshot's finalizers, and the name of its default `class`. `policy` is that of its content, if it has
/// one or is about to.
pub fn set_finalizers_and_class(
    snapshot: &Snapshot,
    policy: Option<DeletionPolicy>,
    class: Option<&SnapshotClass>,
) -> Flow {
    let wanted: &[&str] = match (snapshot.family, policy) {
        (Family::Single, Some(DeletionPolicy::Delete)) if snapshot.source != Source::Member => {
            &[finalizer::SOURCE, finalizer::BOUND]
        }
        (Family::Single, _) => &[finalizer::SOURCE],
        (Family::Group, Some(_)) => &[finalizer::GROUP],
        (Family::Group, None) => &[],
    };
    let (meta, words, mut patch) = (&snapshot.meta, snapshot.words(), Value::Null);
    if !wanted.iter().all(|finalizer| meta.has(finalizer)) {
        patch["metadata"]["finalizers"] = json!(meta.finalizers_with(wanted));
    }
    if let Some(class) = class.filter(|_| snapshot.class.is_none()) {
        patch["spec"][words.class_field] = json!(class.metadata.name);
    }
    if patch.is_null() {
        return Continue(());
    }
    Break(Step::write(snapshot.target(), Request::patch(meta, patch), Report::event(words.reasons.finalizer_refused)))
}

/// The class is read afresh, because its policy decides whether the snapshot will be deleted.
pub fn named_class(view: &View, snapshot: &Snapshot, name: &str) -> Flow<Arc<SnapshotClass>> {
    let (words, resource) = (snapshot.words(), Resource::Class(snapshot.family));
    let target = resource.object(&name.into());
    let synced = view.known(&target).filter(|_| view.sync(resource).is_continue());
    let found = if synced.is_some() { synced } else { view.fresh(&target)? };
    if let Some(class) = found.and_then(Record::class) {
        return Continue(class);
    }
    let message = format!("The {}Class {name:?} does not exist", words.kind);
    Break(fail(view, snapshot, Report::status(words.reasons.class_missing), &message)?)
}

fn default_class(view: &View, snapshot: &Snapshot) -> Flow<Arc<SnapshotClass>> {
    let (words, resource) = (snapshot.words(), Resource::Class(snapshot.family));
    let cause = match sources::find(view, snapshot)? {
        Err(unusable) => unusable.cause,
        Ok(volumes) => {
            view.sync(resource)?;
            let driver = volumes.first().map_or("", |volume| volume.driver.as_str());
            let classes = view.by_index(resource, &index::all()).filter_map(Record::class);
            let defaults: Vec<_> = classes
                .filter(|class| {
                    class.driver == driver && class.metadata.annotation(words.default_class) == Some("true")
                })
                .collect();
            match &*defaults {
                [class] => return Continue(class.clone()),
                [] => format!("the driver {driver} has no default class"),
                several => format!("the driver {driver} has {} default classes", several.len()),
            }
        }
    };
    let message = format!("Cannot choose a {}Class: {cause}", words.kind);
    Break(fail(view, snapshot, Report::status(words.reasons.no_default_class), &message)?)
}

/// Reports a failure, unless the API server has a content that the cache does not show yet.
fn fail(view: &View, snapshot: &Snapshot, report: Report, message: &str) -> Flow<Step> {
    view.fresh(&snapshot.content_target())?;
    Continue(status::fail(view, snapshot, report, message))
}

fn new_content(view: &View, snapshot: &Snapshot, class: &SnapshotClass, volumes: &[SourceVolume]) -> Value {
    let (words, meta, target) = (snapshot.words(), &snapshot.meta, snapshot.content_target());
    let [kind, content_kind] = [snapshot.target().resource, target.resource].map(|it| view.settings.kind(it));
    let reference = ObjectReference { kind, key: meta.key.clone(), uid: meta.uid.to_string(), version: meta.version };
    let mut spec = json!({
        "driver": class.driver,
        "deletionPolicy": class.deletion_policy,
        words.class_field: class.metadata.name,
        words.ref_field: core::ObjectReference::from(&reference),
    });
    if let (Family::Single, [volume]) = (snapshot.family, volumes) {
        spec["source"]["volumeHandle"] = json!(volume.handle);
        if view.settings.records_volume_mode {
            spec["sourceVolumeMode"] = json!(volume.spec.volume_mode);
        }
    } else {
        spec["source"]["volumeHandles"] = volumes.iter().map(|volume| json!(volume.handle)).collect();
    }
    json!({
        "apiVersion": content_kind.api_version,
        "kind": content_kind.name,
        "metadata": {"name": target.key.as_str(), "finalizers": [words.content.finalizer]},
        "spec": spec,
    })
}

pub fn annotate_secret(content: &mut Value, names: &ContentNames, secret: Option<&SecretRef>) {
    if let Some(SecretRef { name, namespace }) = secret {
        content["metadata"]["annotations"][names.secret_name] = json!(name);
        content["metadata"]["annotations"][names.secret_namespace] = json!(namespace);
    }
}

/// The first Node by name that can reach the volume. None if the PV has no node affinity.
fn node_of(view: &View, volume: &SourceVolume) -> Flow<Result<Option<Key>, Event>> {
    if volume.spec.affinity().is_empty() {
        return Continue(Ok(None));
    }
    for name in view.cache.lookup(Resource::Node, &index::all()) {
        let labels = view.cache.get(Resource::Node, &name).and_then(Record::node);
        if labels.is_some_and(|labels| volume.spec.is_accessible_from(&labels)) {
            return Continue(Ok(Some(name)));
        }
    }
    view.sync(Resource::Node)?;
    let message = format!(
        "No Node matches the node affinity of the claim {}, so the content has no label {MANAGED_BY}, and no \
         csi-snapshotter on a node will take it",
        volume.claim.meta.key
    );
    Continue(Err(Event::warning("SnapshotNodeNotFound", message)))
}
