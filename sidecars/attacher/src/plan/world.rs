//! A cluster and a driver in memory, on which the tests carry out the planner's steps.

use std::{collections::BTreeSet, sync::Arc};

use outrigger_common::{
    cluster::{StringMap, store::Synced},
    driver::{CallError, Code},
    storage::CsiVolume,
};
use serde_json::{Value, json};

use super::{
    attachment::next,
    observed::{Observed, Settings},
    publications::after_failure,
    step::{Progress, Publication, Step},
};
use crate::{
    memory::Memory,
    node_ids,
    records::{AttachmentRecord, Reducer, VolumeRecord},
};

pub const DRIVER: &str = "ebs.csi.aws.com";
pub const FINALIZER: &str = "external-attacher/ebs-csi-aws-com";
pub const DELETED: &str = "2026-01-01T00:00:00Z";

#[derive(Clone)]
pub struct World {
    pub attachment: Value,
    pub volume: Value,
    /// A second VolumeAttachment, and its PV.
    pub other: Option<(Value, Value)>,
    /// What a read of the VolumeAttachment or the PV reveals, and the cache had not shown.
    pub on_fetch: fn(&mut World),
    pub node_id: Option<&'static str>,
    pub memory: Memory,
    pub settings: Settings,
    /// The driver answers an unpublish from this node ID with this code.
    pub refuses: Option<(&'static str, Code)>,
    /// Pairs of a handle and a node ID.
    pub published: BTreeSet<(String, String)>,
}

pub fn attachment_record(attachment: &Value) -> Arc<AttachmentRecord> {
    Reducer::new(DRIVER.into()).attachment(serde_json::from_value(attachment.clone()).unwrap()).unwrap().ours.unwrap()
}

fn volume_record(volume: &Value) -> Option<Arc<VolumeRecord>> {
    let volume = serde_json::from_value::<Option<_>>(volume.clone()).unwrap();
    volume.map(|volume| Reducer::new(DRIVER.into()).volume(volume))
}

impl World {
    /// A new VolumeAttachment of the volume `vol`, on a node whose ID is `i-1`.
    pub fn new() -> Self {
        let source = json!({"persistentVolumeName": "pv"});
        Self {
            attachment: json!({"spec": {"attacher": DRIVER, "nodeName": "n", "source": source}}),
            volume: json!({"spec": {"accessModes": ["ReadWriteOnce"], "csi": {"volumeHandle": "vol"}}}),
            other: None,
            on_fetch: |_| {},
            node_id: Some("i-1"),
            memory: Memory::default(),
            settings: Settings { publishes: true, ..Settings::default() },
            refuses: None,
            published: BTreeSet::new(),
        }
    }

    /// The same, once both objects have the finalizer and `node_id` is noted.
    pub fn noted(node_id: &str) -> Self {
        let mut world = Self::new();
        world.volume["metadata"]["finalizers"] = json!([FINALIZER]);
        world.protect(&[node_id.into()]);
        world
    }

    pub fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    pub fn protect(&mut self, ids: &[String]) {
        let mut annotations = node_ids::patch(ids);
        annotations.as_object_mut().unwrap().retain(|_, value| !value.is_null());
        self.attachment["metadata"]["annotations"] = annotations;
        self.attachment["metadata"]["finalizers"] = json!([FINALIZER]);
    }

    pub fn delete(&mut self) {
        self.attachment["metadata"]["deletionTimestamp"] = json!(DELETED);
    }

    pub fn volume_record(&self) -> Option<Arc<VolumeRecord>> {
        volume_record(&self.volume)
    }

    pub fn csi_volume(&self) -> Option<CsiVolume> {
        self.volume_record()?.csi.clone().ok()
    }

    /// Forces the PV away, or replaces it with one that has this CSI source.
    pub fn replace_volume(&mut self, csi: Option<Value>) {
        let old = self.csi_volume();
        self.volume = csi.map_or(Value::Null, |csi| json!({"spec": {"accessModes": ["ReadWriteOnce"], "csi": csi}}));
        if let Some(old) = old {
            let new = self.csi_volume();
            self.memory.volume_changed(&attachment_record(&self.attachment), &old, new.as_ref());
        }
    }

    /// Plans and carries out one step, and tells whether the reconcile goes on after it.
    pub fn step(&mut self, progress: &mut Progress) -> (Step, bool) {
        let (attachment, volume) = (attachment_record(&self.attachment), self.volume_record());
        let used_by_others = self.other.as_ref().map(|(attachment, volume)| {
            Observed::of(&attachment_record(attachment), volume_record(volume).as_deref()).in_use()
        });
        let observed = Observed {
            used_by_others: &used_by_others.unwrap_or_default(),
            attachment: &attachment,
            volume: volume.as_deref(),
            remembered: &self.memory.volumes,
            node_id: self.node_id,
            forced: self.memory.forced,
            is_undo: false,
            extra_failures: self.memory.extra_failures,
            is_detach_unrecorded: self.memory.is_detach_unrecorded,
        };
        let step = next(observed, progress, &self.settings);
        if matches!(step, Step::Fail(_)) {
            let after = after_failure(&step, observed, false);
            self.memory.extra_failures = after.extra_failures;
            if after.goes_on {
                progress.attachment_is_fresh = false;
                return (step, true);
            }
        }
        match &step {
            Step::FetchVolume(_) | Step::FetchAttachment => (self.on_fetch)(self),
            Step::ProtectVolume(_) => self.volume["metadata"]["finalizers"] = json!([FINALIZER]),
            Step::SyncAttachments => progress.attachments_synced = Some(Synced::assume(())),
            Step::ProtectAttachment(ids) => self.protect(ids),
            Step::Publish(_, request) => {
                self.published.insert((request.volume_id.clone(), request.node_id.clone()));
                progress.publish_context = Some(StringMap::new());
            }
            Step::Unpublish(publication) => {
                progress.unpublished.push((publication.clone(), self.unpublish(publication)));
            }
            Step::RemoveFinalizer => self.attachment["metadata"]["finalizers"] = json!([]),
            Step::RecordAttached(_) => self.attachment["status"]["attached"] = json!(true),
            Step::RecordDetached => self.attachment["status"]["attached"] = json!(false),
            Step::ReadSecret(_) | Step::GiveUp(_) | Step::SkipUnpublish | Step::Fail(_) | Step::Stop => {}
        }
        progress.completed(&step);
        let is_last = matches!(step, Step::RecordAttached(_) | Step::RecordDetached | Step::Fail(_) | Step::Stop);
        (step, !is_last)
    }

    pub fn reconcile(&mut self) -> Vec<Step> {
        let (mut progress, mut steps) = (Progress::default(), Vec::new());
        loop {
            let (step, goes_on) = self.step(&mut progress);
            steps.push(step);
            assert!(steps.len() < 1000, "the reconcile does not end");
            if !goes_on {
                return steps;
            }
        }
    }

    fn unpublish(&mut self, Publication { volume, node_id }: &Publication) -> Result<(), CallError> {
        if let Some((_, code)) = self.refuses.filter(|(id, _)| id == node_id) {
            return Err(CallError::answer(code, "refused"));
        }
        self.published.remove(&(volume.handle.to_string(), node_id.clone()));
        Ok(())
    }
}
