//! Plays seeded histories on upstream's sidecars and on ours, and compares how they end. `docs/comparing.md` has the
//! method.

mod action;
mod backend;
mod clauses;
mod crew;
mod doubts;
mod end;
mod generator;
mod history;
mod intended;
mod kubernetes;
mod mirror;
mod moves;
mod play;
mod player;
mod recording;
mod reduce;
mod run;
mod schedule;
mod snapshot_actions;
mod storage;
mod volume_actions;

pub use action::{Action, Call, Fault, Name};
pub use clauses::{Clause, Difference, differences};
pub use crew::Makes;
pub use end::{End, Kind, Standing, Thing};
pub use history::History;
pub use intended::INTENDED;
pub use play::play;
pub use recording::Recording;
pub use run::{Finding, Report, compare};
pub use schedule::{BATCH, Make, Schedule};
