//! What to do about a VolumeAttachment or a PV's finalizer, decided without I/O.

mod attachment;
mod observed;
mod step;
#[cfg(test)]
mod tests;
mod volume_finalizer;
#[cfg(test)]
mod world;

pub use self::{
    attachment::{is_due, next},
    observed::{Observed, Settings, node_ids_in_use},
    step::{Problem, Progress, Publication, Step},
    volume_finalizer::{may_remove_finalizer, outlives_finalizer},
};
