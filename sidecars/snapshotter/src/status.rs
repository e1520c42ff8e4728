//! A content's status, and how the driver's answers change it.

use jiff::Timestamp;
use outrigger_common::{
    snapshot::{MemberInfo, SnapshotError},
    text,
};
use serde_json::{Map, Value, json};

use crate::family::Family;

/// A driver's error may be a megabyte long, and the snapshot controller copies it to the user's object.
const MAX_MESSAGE_BYTES: usize = 8 * 1024;

/// The `status` of a content of either kind.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Status {
    /// The ID of the snapshot, or of the group snapshot.
    pub handle: Option<String>,
    pub ready_to_use: Option<bool>,
    pub creation_time: Option<Timestamp>,
    /// Only a VolumeSnapshotContent has this.
    pub restore_size: Option<i64>,
    /// The group snapshot that a VolumeSnapshotContent's snapshot belongs to.
    pub group_handle: Option<String>,
    /// The `volumeSnapshotInfoList` of a VolumeGroupSnapshotContent.
    pub members: Vec<MemberInfo>,
    pub error: Option<SnapshotError>,
}

impl Status {
    /// Adds what the driver has answered. Only readiness ever changes once it is written.
    #[must_use]
    pub fn with_answer(self, answer: &Self, now: Timestamp) -> Self {
        let mut members = self.members;
        for answered in &answer.members {
            match members.iter_mut().find(|known| known.snapshot_handle == answered.snapshot_handle) {
                Some(known) => {
                    known.ready_to_use = answered.ready_to_use;
                    known.creation_time = known.creation_time.or(answered.creation_time);
                    known.restore_size = known.restore_size.or(answered.restore_size);
                }
                None => members.push(answered.clone()),
            }
        }
        Self {
            handle: self.handle.or_else(|| answer.handle.clone()),
            ready_to_use: answer.ready_to_use,
            creation_time: self.creation_time.or(answer.creation_time).or(Some(now)),
            restore_size: self.restore_size.filter(|size| *size > 0).or(answer.restore_size).or(self.restore_size),
            group_handle: self.group_handle.or_else(|| answer.group_handle.clone()),
            members,
            error: None,
        }
    }

    /// Records a failure. None if the status shows that very message already.
    pub fn with_error(self, message: &str, now: Timestamp) -> Option<Self> {
        let error = SnapshotError::new(text::prefix(message, MAX_MESSAGE_BYTES).into(), now);
        if self.error.as_ref().is_some_and(|stored| stored.message == error.message) {
            return None;
        }
        Some(Self { ready_to_use: Some(false), error: Some(error), ..self })
    }

    /// What is left once the snapshot has been deleted.
    #[must_use]
    pub fn cleared(self, family: Family) -> Self {
        let error = self.error.filter(|_| family == Family::Snapshot);
        Self { group_handle: self.group_handle, members: self.members, error, ..Self::default() }
    }

    /// The JSON merge patch that turns this status into `new`. It leaves fields that we do not know as they are.
    pub fn patch_to(&self, new: &Self, family: Family) -> Value {
        let pairs = self.fields(family).into_iter().zip(new.fields(family));
        let changed = pairs.filter(|(old, new)| old != new).map(|(_, (name, value))| (name.to_owned(), value));
        Value::Object(changed.collect::<Map<_, _>>())
    }

    /// An absent field is null.
    fn fields(&self, family: Family) -> Vec<(&'static str, Value)> {
        let mut fields = vec![("readyToUse", json!(self.ready_to_use)), ("error", json!(self.error))];
        match family {
            Family::Snapshot => fields.extend([
                ("snapshotHandle", json!(self.handle)),
                ("creationTime", json!(self.creation_time.and_then(nanoseconds))),
                ("restoreSize", json!(self.restore_size)),
                ("volumeGroupSnapshotHandle", json!(self.group_handle)),
            ]),
            Family::Group => fields.extend([
                ("volumeGroupSnapshotHandle", json!(self.handle)),
                ("creationTime", json!(self.creation_time.map(whole_seconds))),
                ("volumeSnapshotInfoList", json!(self.members)),
            ]),
        }
        fields
    }
}

/// None for a time that the API's 64 bits cannot hold.
pub fn nanoseconds(time: Timestamp) -> Option<i64> {
    time.as_nanosecond().try_into().ok()
}

fn whole_seconds(time: Timestamp) -> Timestamp {
    Timestamp::from_second(time.as_second()).unwrap_or(time)
}
