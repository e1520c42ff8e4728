//! The work queue: keys in, at most one worker on each, back-off on failure.

mod gauges;
mod lanes;
mod per_key;
mod schedule;
#[cfg(test)]
mod tests;
mod work_queue;

pub(crate) use self::work_queue::Reconcile;
pub use self::{
    lanes::{Direction, Lane},
    per_key::{PerKey, SlowRetry},
    schedule::{Outcome, Trigger},
    work_queue::Queue,
};
