//! Checks each slim type's JSON names and protobuf tags against types that others generated from the API.

mod json;
mod protobuf;
