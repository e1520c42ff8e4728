//! Every decision, without I/O.
//!
//! One reconcile is an [`Attempt`]. [`next`] gives its next [`Step`], and [`Attempt::record`] takes the step's [`Reply`].
//! Each call of [`next`] starts from the top, so a reconcile that was cut short resumes from what the objects show.
//! [`wake`] says which objects a change concerns.

mod attempt;
mod binding;
mod claim;
mod content;
mod create;
mod deletion;
mod members;
mod next;
mod restores;
mod settings;
mod sources;
mod status;
mod step;
#[cfg(test)]
mod tests;
mod view;
mod wake;

pub use self::{
    attempt::{Attempt, Memory},
    claim::RELEASE_CLAIM,
    next::{is_due, next},
    settings::{GroupApi, Settings},
    step::{Access, Event, Reply, Request, Step, SyncPoint, Write},
    wake::wake,
};
