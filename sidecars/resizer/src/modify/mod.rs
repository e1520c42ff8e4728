//! Modifies a volume when its claim names another VolumeAttributesClass.

mod attempt;
mod modifier;
mod plan;
#[cfg(test)]
mod tests;

pub use self::modifier::Modifier;
