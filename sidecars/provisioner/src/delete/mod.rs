//! Deletes released volumes, keeps the finalizer on the PVs that need it, and looks after orphans.
//!
//! [`next`](next::next) holds every decision and does no I/O. The executor carries out its steps.

mod attachments;
mod executor;
mod next;
mod report;
mod secret;
#[cfg(test)]
mod tests;

pub use self::executor::Deleter;
