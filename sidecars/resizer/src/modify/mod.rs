//! Modifies a volume when its claim names another VolumeAttributesClass.

mod attempt;
#[cfg(test)]
mod crash_tests;
mod modifier;
mod plan;
#[cfg(test)]
mod tests;

pub use self::modifier::Modifier;
