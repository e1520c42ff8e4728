//! A list's `metadata`.

use serde::Deserialize;

use crate::cluster::ResourceVersion;

/// What a list says of itself.
#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ListMeta {
    pub resource_version: ResourceVersion,
    #[serde(default)]
    pub r#continue: String,
    /// The API server counts the objects on later pages only for a list without a selector.
    pub remaining_item_count: Option<i64>,
}

crate::tags!(ListMeta { resource_version: 2, r#continue: 3, remaining_item_count: 4 });
