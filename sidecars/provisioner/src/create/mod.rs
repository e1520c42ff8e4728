//! Provisioning: from a waiting claim, or a journal entry, to a PV.
//!
//! [`next`] holds every decision and does no I/O. The executor carries out each [`Step`], notes the answer in
//! [`Observed`], and asks again.

mod build;
mod class_reader;
mod conclude;
mod executor;
mod failure;
mod namesakes;
mod next;
mod node_election;
mod observed;
mod prepare;
mod report;
mod resume;
mod state;
mod step;
#[cfg(test)]
mod tests;
mod trust;

pub use self::executor::Creator;
#[cfg(test)]
pub use self::{
    namesakes::delays_first_call,
    next::next,
    observed::{Cache, ClaimState, Live, Observed, PvForm, Settings},
    state::{Attempt, Created, State},
    step::{ReconcileResult, Report, Step},
};
