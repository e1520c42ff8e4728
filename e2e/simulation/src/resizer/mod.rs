//! The resizer: a claim gets its size and its class, and never shows either before the volume has it.

mod people;
mod rules;

pub use self::{
    people::{THEME, create_classes, name_class, request_more},
    rules::{Books, PRE_RESIZE_CAPACITY, due, observe},
};
