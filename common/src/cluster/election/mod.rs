//! Leader election on a Lease.

mod elector;
mod options;
mod rules;
#[cfg(test)]
mod tests;
mod validity;

pub use self::{elector::Elector, options::Options, rules::Timing, validity::LeaseValidity};
