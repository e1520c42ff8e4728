//! Random histories of a cluster, in which the real step functions, reducers and journal state do the deciding.
//!
//! Only the I/O is modelled. Between any two steps the process can crash, a cache can fall behind, and upstream's
//! provisioner, Kubernetes or a person can act. [`rules`] says what may be deleted, and [`history`] what may remain.

mod cluster;
mod creating;
mod deleting;
mod driver;
pub mod fixtures;
mod history;
mod people;
mod process;
mod rules;
pub mod script;
mod tests;
mod upstream;
mod world;
