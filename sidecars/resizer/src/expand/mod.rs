//! Expands a volume when its claim requests more storage.

mod annotation;
mod attempt;
mod expander;
mod plan;
mod pods;
#[cfg(test)]
mod tests;

pub use self::expander::Expander;
