//! Every decision about a content, without I/O.
//!
//! One reconcile is an [`Attempt`]. [`next`] gives its next [`Step`], and [`Attempt::record`] takes the step's [`Reply`].

mod attempt;
mod call;
mod deletion;
mod inputs;
mod members;
mod next;
mod request;
mod step;
#[cfg(test)]
mod testing;
#[cfg(test)]
mod tests;

pub use self::{
    attempt::{Attempt, GroupState, Memory},
    call::{Answer, Call},
    next::next,
    request::{Class, Naming, Settings},
    step::{Reply, SecretFailure, Step, Warning, Write, Written},
};
