//! The provisioner: by itself it deletes only what upstream would, and it keeps every volume in sight.

mod books;
mod cases;
mod moves;
mod people;
mod rules;
mod shadow;
mod upstream;

pub use self::{
    books::Books,
    people::THEME,
    rules::{due_at_the_end, due_once_repaired, observe},
};

const FINALIZER: &str = "external-provisioner.volume.kubernetes.io/finalizer";
