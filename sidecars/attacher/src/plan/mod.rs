//! What to do about a VolumeAttachment or a PV's finalizer, decided without I/O.

mod attachment;
mod observed;
mod publications;
mod step;
#[cfg(test)]
mod tests;
mod volume_finalizer;
#[cfg(test)]
mod world;

pub use self::{
    attachment::{is_detaching, is_due, needs_first_lists, next},
    observed::{InUse, Observed, Settings},
    publications::after_failure,
    step::{Problem, Progress, Publication, Step},
    volume_finalizer::{awaits_finalizer_removal, may_remove_finalizer},
};
