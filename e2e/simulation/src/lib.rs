//! Plays seeded histories of a simulated cluster through the real controllers.
//!
//! Each controller runs whole, through its library's `run`, on one thread with a paused clock. The simulation sees only
//! its HTTP requests and its CSI calls, and the seed decides when each is served and what goes wrong with it.
//!
//! A controller's folder has its people, who act with no regard for the work in progress, and its rules.

#![cfg(test)]
#![cfg(all(target_os = "linux", target_pointer_width = "64"))]

mod api;
mod attacher;
mod determinism;
mod driver;
mod endings;
mod history;
mod kubernetes;
mod network;
mod objects;
mod process;
mod provisioner;
mod resizer;
mod script;
mod snapshots;
mod storage;
mod tests;
mod together;
mod world;
