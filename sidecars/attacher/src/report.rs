//! Tells people of a failed attach or detach, in the words by which they know the volume.

use std::{fmt::Display, time::Duration};

use k8s_openapi::api::core::v1::Event;
use outrigger_common::{
    cluster::{Key, Kind, Object, ResourceVersion, api::Access, events::ObjectReference},
    controller::Term,
    storage::{PersistentVolume, VolumeAttachment},
};
use tokio::{sync::Mutex, time::Instant};

use crate::records::AttachmentRecord;

const PERMISSION_RECHECK: Duration = Duration::from_mins(1);

pub struct Reporter {
    term: Term,
    /// Whether the role allows Events, and when that was asked. Upstream's stock role does not.
    may_record: Mutex<Option<(bool, Instant)>>,
}

/// A VolumeAttachment whose reconcile has failed.
pub struct Failure<'a> {
    pub key: &'a Key,
    pub attachment: &'a AttachmentRecord,
    /// `attach` or `detach`.
    pub operation: &'static str,
    /// None for an inline volume.
    pub pv: Option<&'a Key>,
    pub handle: Option<&'a str>,
}

impl Reporter {
    pub fn new(term: &Term) -> Self {
        Self { term: term.clone(), may_record: Mutex::default() }
    }

    pub async fn failed(&self, failure: Failure<'_>, error: &(impl Display + Sync)) {
        let Failure { key, attachment, operation, pv, handle } = failure;
        let (node, claim) = (&attachment.node, self.claim_of(pv).await);
        let (pv, claim) = (pv.map(Key::as_str), claim.as_ref().map(Key::as_str));
        tracing::warn!(%node, pv, claim, volume = handle, err = %error, "Cannot {operation}");
        if self.term.unless_closing(self.may_record()).await != Some(true) {
            return;
        }
        let names = [("node", Some(node.as_str())), ("PV", pv), ("claim", claim), ("volume", handle)];
        let names: Vec<_> = names.into_iter().filter_map(|(kind, name)| Some(format!("{kind} {}", name?))).collect();
        let (uid, version) = (attachment.uid.to_string(), ResourceVersion::default());
        let object = ObjectReference { kind: VolumeAttachment::KIND, key: key.clone(), uid, version };
        let reason = if operation == "detach" { "FailedDetachVolume" } else { "FailedAttachVolume" };
        self.term.events.warning(&object, reason, &format!("Cannot {operation} ({}): {error}", names.join(", ")));
    }

    /// The cache keeps no `claimRef`, which would cost memory for every PV.
    async fn claim_of(&self, pv: Option<&Key>) -> Option<Key> {
        let api = self.term.api.optional("a failure does not name its claim");
        let volume = self.term.unless_closing(api.get::<PersistentVolume>(pv?)).await?.ok()??;
        Some(volume.spec.claim_ref?.key())
    }

    async fn may_record(&self) -> bool {
        let mut known = self.may_record.lock().await;
        if known.is_none_or(|(_, asked)| asked.elapsed() > PERMISSION_RECHECK) {
            // The Events of an object without a namespace go into this one.
            let access = Access::new("create", Kind::of::<Event>()).within("default");
            *known = Some((self.term.api.review(&access).await.unwrap_or(false), Instant::now()));
        }
        known.is_some_and(|(is_allowed, _)| is_allowed)
    }
}
