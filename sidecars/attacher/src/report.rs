//! Tells people of a failed attach or detach, in the words by which they know the volume.

use k8s_openapi::api::core::v1::Event;
use outrigger_common::{
    cluster::{
        Key, Kind, Object, ResourceVersion,
        api::Access,
        events::{ObjectReference, Severity},
    },
    controller::Term,
    storage::{PersistentVolume, VolumeAttachment},
};

use crate::{
    logged::Logged,
    records::{AttachmentRecord, Source},
};

/// An untimely attach gets no warning for so many tries, which take half a minute with the default back-off.
const QUIET_TRIES: u32 = 5;

pub struct Reporter {
    term: Term,
    /// By the VolumeAttachment's name.
    pub logged: Logged,
}

/// What has gone wrong with a VolumeAttachment.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Trouble {
    Attach,
    /// The attach came too early or too late for its node or its PV, as happens in a healthy cluster.
    UntimelyAttach,
    Detach,
    /// The work goes on, although the volume may still be published.
    LeftPublished,
}

pub struct Warning<'a> {
    pub key: &'a Key,
    pub attachment: &'a AttachmentRecord,
    pub trouble: Trouble,
    pub handle: Option<&'a str>,
    pub cause: &'a str,
}

impl Reporter {
    pub fn new(term: &Term) -> Self {
        Self { term: term.clone(), logged: Logged::default() }
    }

    /// Logs a warning once for as long as it lasts. Its Event is repeated, because Events expire.
    pub async fn warn(&self, Warning { key, attachment, trouble, handle, cause }: Warning<'_>) {
        let (reason, summary) = match trouble {
            Trouble::Attach | Trouble::UntimelyAttach => ("FailedAttachVolume", "Cannot attach"),
            Trouble::Detach => ("FailedDetachVolume", "Cannot detach"),
            Trouble::LeftPublished => ("VolumeLeftPublished", "Going on after a failed unpublish"),
        };
        let node = attachment.node.as_str();
        if trouble == Trouble::UntimelyAttach && self.logged.count(key, (&attachment.uid, cause)) <= QUIET_TRIES {
            tracing::debug!(node, cause, "The attach must wait");
            return;
        }
        let is_new = self.logged.is_new(key, (&attachment.uid, trouble, handle, cause));
        let may_record = self.may_record().await;
        if !is_new && !may_record {
            return;
        }

        let pv = if let Source::Volume(name) = &attachment.source { Some(name) } else { None };
        let spec = self.read_volume(pv).await.unwrap_or_default().spec;
        let pv = pv.map(Key::as_str);
        let claim = spec.claim_ref.map(|claim| claim.key());
        let claim = claim.as_ref().map(Key::as_str);
        let handle = handle.or(spec.csi.as_ref().map(|csi| csi.volume_handle.as_str()));
        if is_new {
            tracing::warn!(%node, pv, claim, volume = handle, err = %cause, "{summary}");
        }
        let names = [("node", Some(node)), ("PV", pv), ("claim", claim), ("volume", handle)];
        let names: Vec<_> = names.into_iter().filter_map(|(kind, name)| Some(format!("{kind} {}", name?))).collect();
        let object = reference(VolumeAttachment::KIND, key, &attachment.uid);
        self.record(&object, Severity::Warning, reason, &format!("{summary} ({}): {cause}", names.join(", "))).await;
    }

    /// Records an Event if the role allows it.
    pub async fn record(&self, object: &ObjectReference, severity: Severity, reason: &'static str, message: &str) {
        if self.may_record().await {
            self.term.events.record(object, severity, reason, message);
        }
    }

    /// The cache keeps no `claimRef`, which would cost memory for every PV.
    async fn read_volume(&self, pv: Option<&Key>) -> Option<PersistentVolume> {
        self.term.unless_closing(self.term.api.get::<PersistentVolume>(pv?)).await?.ok()?
    }

    /// Upstream's stock role allows no Events, so the attacher asks before it sends one.
    async fn may_record(&self) -> bool {
        // The Events of an object without a namespace go into this one.
        let access = Access::new("create", Kind::of::<Event>()).within("default");
        match self.term.api.is_granted(&access.permission) {
            Some(is_granted) => is_granted,
            None => matches!(self.term.unless_closing(self.term.api.may(&access)).await, Some(Ok(true))),
        }
    }
}

pub fn reference(kind: Kind, key: &Key, uid: &str) -> ObjectReference {
    ObjectReference { kind, key: key.clone(), uid: uid.into(), version: ResourceVersion::default() }
}
