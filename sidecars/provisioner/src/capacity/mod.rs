//! Publishes one CSIStorageCapacity for each StorageClass in each topology segment.

mod cleanup;
mod inventory;
mod labels;
mod owner;
mod plan;
mod publisher;
mod record;
mod refresh;

pub use self::publisher::Publisher;
