//! Why the reconcile of a VolumeAttachment failed, and what its status says of that.

use outrigger_common::{
    cluster::{
        api::{ApiError, Patch},
        secrets::SecretError,
        store::SyncError,
    },
    driver::CallError,
};

use crate::{plan::Problem, records::AttachmentRecord, report::Trouble, status};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Problem(#[from] Problem),
    #[error(transparent)]
    Secret(#[from] SecretError),
    #[error(transparent)]
    Publish(#[from] CallError),
    #[error(transparent)]
    Api(#[from] ApiError),
    #[error(transparent)]
    Sync(#[from] SyncError),
    /// This error is not written to the status, because a write of the status is what failed.
    #[error("cannot record the result: {0}")]
    Unrecorded(ApiError),
}

impl Error {
    pub fn is_failed_unpublish(&self) -> bool {
        matches!(self, Self::Problem(Problem::Unpublish(_) | Problem::UnpublishFormer(..)))
    }

    pub fn is_refusal(&self) -> bool {
        matches!(self, Self::Publish(call) if !call.may_be_running())
    }

    pub fn trouble(&self, is_detach: bool) -> Trouble {
        match self {
            _ if is_detach => Trouble::Detach,
            Self::Problem(Problem::NoNodeId(_) | Problem::VolumeDeleting(_)) => Trouble::UntimelyAttach,
            _ => Trouble::Attach,
        }
    }

    pub fn status_patch(&self, attachment: &AttachmentRecord, records_codes: bool) -> Option<Patch> {
        let code = match self {
            Self::Unrecorded(_) => return None,
            Self::Publish(call) if records_codes => Some(call.code),
            _ => None,
        };
        Some(if attachment.deleting {
            status::detach_error(&attachment.uid, &self.to_string())
        } else {
            status::attach_error(&attachment.uid, attachment.attached, &self.to_string(), code)
        })
    }
}
