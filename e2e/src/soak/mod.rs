//! Random lives of volumes and snapshots under random faults, checked against the driver's own books.

mod books;
mod crew;
mod end;
mod faults;
mod lives;
mod run;
mod snapshot_lives;
mod state;
mod terms;

pub use self::{
    run::run,
    state::{Plan, Tally},
};
