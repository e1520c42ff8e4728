//! Prints messages without their secrets, and tells which secrets they hold.

use std::{collections::BTreeMap, fmt::Debug};

use serde_json::{Map, Value};

/// What stands in for a secret.
pub const STRIPPED: &str = "***stripped***";

/// A message whose fields can be walked.
pub trait Redact {
    /// Adds each field of the message to `fields`.
    fn visit(&self, fields: &mut Fields);

    /// Returns the message's secrets, so that they can be removed from an error that quotes them.
    fn secret_values(&self) -> Vec<String> {
        let mut secrets = Vec::new();
        self.visit(&mut Fields::Secrets(&mut secrets));
        secrets
    }
}

/// What a walk through a message collects.
pub enum Fields<'a> {
    /// The fields as they may be logged.
    Shown(&'a mut Map<String, Value>),
    /// Only the secrets. Every call needs them, and a request can name thousands of nodes, so nothing else is copied.
    Secrets(&'a mut Vec<String>),
}

impl Fields<'_> {
    pub(crate) fn json(message: &dyn Redact) -> Value {
        let mut shown = Map::new();
        message.visit(&mut Fields::Shown(&mut shown));
        Value::Object(shown)
    }

    pub(crate) fn plain(&mut self, name: &str, value: &dyn Field) {
        match self {
            Self::Shown(_) if value.is_unset() => {}
            Self::Shown(shown) => {
                shown.insert(name.into(), value.show());
            }
            Self::Secrets(secrets) => value.find_secrets(secrets),
        }
    }

    pub(crate) fn named<E: TryFrom<i32> + Debug>(&mut self, name: &str, number: i32) {
        if let Self::Shown(shown) = self
            && number != 0
        {
            shown.insert(name.into(), E::try_from(number).map_or(number.into(), |known| format!("{known:?}").into()));
        }
    }

    pub(crate) fn secret(&mut self, name: &str, value: &(impl Field + Sensitive)) {
        match self {
            Self::Shown(_) if value.is_unset() => {}
            Self::Shown(shown) => {
                shown.insert(name.into(), STRIPPED.into());
            }
            Self::Secrets(secrets) => secrets.extend(value.texts().map(str::to_owned)),
        }
    }
}

pub(crate) trait Sensitive {
    fn texts(&self) -> impl Iterator<Item = &str>;
}

impl Sensitive for BTreeMap<String, String> {
    fn texts(&self) -> impl Iterator<Item = &str> {
        self.values().map(String::as_str)
    }
}

/// Mount options: only what follows a `=` can be a credential.
impl Sensitive for Vec<String> {
    fn texts(&self) -> impl Iterator<Item = &str> {
        self.iter().flat_map(|options| options.split(',')).filter_map(|option| Some(option.split_once('=')?.1))
    }
}

pub(crate) trait Field {
    fn is_unset(&self) -> bool;
    fn show(&self) -> Value;
    fn find_secrets(&self, secrets: &mut Vec<String>);
}

macro_rules! scalar_fields {
    ($($scalar:ty),*) => {$(
        impl Field for $scalar {
            fn is_unset(&self) -> bool {
                *self == <$scalar>::default()
            }
            fn show(&self) -> Value {
                serde_json::json!(self)
            }
            fn find_secrets(&self, _: &mut Vec<String>) {}
        }
    )*};
}
scalar_fields!(bool, i32, i64, String, BTreeMap<String, String>);

impl<M: Redact> Field for M {
    fn is_unset(&self) -> bool {
        false
    }
    fn show(&self) -> Value {
        Fields::json(self)
    }
    fn find_secrets(&self, secrets: &mut Vec<String>) {
        self.visit(&mut Fields::Secrets(secrets));
    }
}

impl<F: Field> Field for Option<F> {
    fn is_unset(&self) -> bool {
        self.is_none()
    }
    fn show(&self) -> Value {
        self.as_ref().map_or(Value::Null, Field::show)
    }
    fn find_secrets(&self, secrets: &mut Vec<String>) {
        self.iter().for_each(|field| field.find_secrets(secrets));
    }
}

impl<F: Field> Field for Vec<F> {
    fn is_unset(&self) -> bool {
        self.is_empty()
    }
    fn show(&self) -> Value {
        self.iter().map(Field::show).collect()
    }
    fn find_secrets(&self, secrets: &mut Vec<String>) {
        self.iter().for_each(|item| item.find_secrets(secrets));
    }
}

macro_rules! redacted_message {
    ($message:ty, |$this:ident, $fields:ident| $visit:block) => {
        impl $crate::Redact for $message {
            fn visit(&$this, $fields: &mut $crate::Fields) $visit
        }
        impl std::fmt::Debug for $message {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                std::fmt::Display::fmt(&$crate::Fields::json(self), f)
            }
        }
    };
}

macro_rules! debug_by_name {
    ($enumeration:ty) => {
        impl std::fmt::Debug for $enumeration {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str(self.as_str_name())
            }
        }
    };
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::csi::{volume_capability::*, *};

    fn secrets() -> BTreeMap<String, String> {
        [("canary-key".into(), "canary-value".into())].into()
    }

    #[test]
    fn a_request_prints_as_sorted_json_without_secrets_or_empty_fields() {
        let mount = MountVolume { mount_flags: vec!["ro,password=hunter2".into()], ..Default::default() };
        let request = CreateVolumeRequest {
            name: "v".into(),
            secrets: secrets(),
            volume_capabilities: vec![VolumeCapability {
                access_type: Some(AccessType::Mount(mount)),
                access_mode: Some(AccessMode { mode: 1 }),
            }],
            ..Default::default()
        };
        let expected = concat!(
            r#"{"name":"v","secrets":"***stripped***","volume_capabilities":[{"access_mode":"#,
            r#"{"mode":"SINGLE_NODE_WRITER"},"mount":{"mount_flags":"***stripped***"}}]}"#
        );
        assert_eq!(format!("{request:?}"), expected);
        assert_eq!(request.secret_values(), ["hunter2", "canary-value"]);
    }

    #[test]
    fn every_message_with_secrets_strips_them() {
        macro_rules! printed {
            ($($message:ident),*) => { [$(format!("{:?}", $message { secrets: secrets(), ..Default::default() })),*] };
        }
        let all = printed!(
            CreateVolumeRequest,
            DeleteVolumeRequest,
            ControllerPublishVolumeRequest,
            ControllerUnpublishVolumeRequest,
            ControllerExpandVolumeRequest,
            ControllerModifyVolumeRequest,
            CreateSnapshotRequest,
            DeleteSnapshotRequest,
            ListSnapshotsRequest,
            CreateVolumeGroupSnapshotRequest,
            DeleteVolumeGroupSnapshotRequest,
            GetVolumeGroupSnapshotRequest,
            NodeStageVolumeRequest,
            NodePublishVolumeRequest,
            NodeExpandVolumeRequest
        );
        assert_eq!(all.len(), include_str!("../csi.proto").matches("> secrets = ").count(), "a message is not listed");
        for text in all {
            assert_eq!(text, r#"{"secrets":"***stripped***"}"#);
        }
    }

    #[test]
    fn a_wrapped_false_and_an_unknown_enum_value_are_shown() {
        assert_eq!(format!("{:?}", ProbeResponse { ready: Some(false) }), r#"{"ready":false}"#);
        assert_eq!(format!("{:?}", AccessMode { mode: 99 }), r#"{"mode":99}"#);
    }
}
