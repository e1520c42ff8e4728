//! The snapshot controller and the snapshotter: no wanted snapshot is deleted, and none is lost from sight.

mod books;
mod people;
mod rules;

pub use self::{
    books::Books,
    people::{THEME, create_classes, delete, deploy, request_group, request_restore, request_snapshot},
    rules::{due_at_the_end, due_while_wanted, observe},
};
