//! Reads a `Status` from protobuf, as far as our errors use it.

use kube::core::{Status, response::StatusDetails};

use crate::cluster::protobuf::{Decode, Error, Value};

#[derive(Default)]
struct StatusFields {
    message: String,
    reason: String,
    details: Option<Details>,
    code: i32,
}

crate::tags!(StatusFields { message: 3, reason: 4, details: 5, code: 6 });

/// Names the object that the failure is about.
#[derive(Default)]
struct Details {
    name: String,
    group: String,
    kind: String,
}

crate::tags!(Details { name: 1, group: 2, kind: 3 });

impl Decode for Status {
    fn decode(value: Value) -> Result<Self, Error> {
        let StatusFields { message, reason, details, code } = StatusFields::decode(value)?;
        let details = details.map(|Details { name, group, kind }| StatusDetails {
            name,
            group,
            kind,
            uid: String::new(),
            causes: Vec::new(),
            retry_after_seconds: 0,
        });
        Ok(Self { message, reason, details, code: code.try_into().unwrap_or_default(), ..Self::default() })
    }
}
