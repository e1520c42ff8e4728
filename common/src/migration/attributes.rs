//! Reads the volume attributes and StorageClass parameters that several plugins share.

use super::error::{Result, invalid};
use crate::cluster::StringMap;

/// The value of `key`, which is in lower case, however the map spells it.
pub fn any_case<'a>(map: &'a StringMap, key: &str) -> Option<&'a String> {
    map.iter().find(|(found, _)| found.eq_ignore_ascii_case(key)).map(|(_, value)| value)
}

pub fn partition(text: &str) -> Result<i32> {
    text.parse().map_err(|_| invalid("volumeAttributes.partition", text, "is not a number"))
}
