//! `check`: whether swapping upstream's sidecars for Outrigger's is safe.

mod assess;
mod command_line;
mod input;
mod manifests;
#[cfg(test)]
mod manual;
mod programs;
mod rbac;
mod report;
#[cfg(test)]
mod tests;

pub use self::{assess::assess, manifests::Manifests};
