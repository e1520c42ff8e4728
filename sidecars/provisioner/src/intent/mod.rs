//! An intent: all that it takes to ask for one volume and to write its PV, when claim, class and node may be gone.
//!
//! Everything in this module is pure. The serialised form is part of the journal's format.

pub mod claim_metadata;
pub mod class;
mod request;
pub mod secrets;
pub mod source;
pub mod topology;
mod volume;

pub use self::{
    request::{Intent, Naming, split_work_key, work_key},
    volume::{DELETION_SECRET, PROVISIONED_BY, ProvisionerIdentity, PvOverrides, Rejection},
};
