//! The attacher: it never unpublishes a volume that a pod may be using, and never loses track of a publication.

mod people;
mod rules;

pub use self::{
    people::THEME,
    rules::{Books, due, observe},
};
