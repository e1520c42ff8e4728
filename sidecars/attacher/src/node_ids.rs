//! The annotations that note the node IDs on which a VolumeAttachment's volume may be published.

use outrigger_common::cluster::StringMap;
use serde_json::{Value, json};

/// Holds the oldest ID. Upstream reads it too, so it always holds exactly one.
pub const NODE_ID: &str = "csi.alpha.kubernetes.io/node-id";
/// Holds the later IDs as a JSON list, and is absent unless the node's ID has changed.
pub const LATER_NODE_IDS: &str = "attacher.outrigger/later-node-ids";
pub const MAX_NODE_IDS: usize = 32;

/// The noted IDs, oldest first.
pub type NodeIds = Result<Vec<String>, UnreadableNodeIds>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[error("the annotation {LATER_NODE_IDS} is not a JSON list of fewer than {MAX_NODE_IDS} strings")]
pub struct UnreadableNodeIds;

/// Removes both annotations from `annotations`, and reads them.
pub fn take(annotations: &mut StringMap) -> NodeIds {
    let oldest = annotations.remove(NODE_ID);
    let later: Vec<String> = match annotations.remove(LATER_NODE_IDS) {
        Some(list) => serde_json::from_str(&list).map_err(|_| UnreadableNodeIds)?,
        None => Vec::new(),
    };
    if later.len() >= MAX_NODE_IDS {
        return Err(UnreadableNodeIds);
    }
    let mut ids = Vec::new();
    for id in oldest.into_iter().chain(later) {
        // An empty `node_id` would ask the driver to unpublish the volume from every node.
        if !id.is_empty() && !ids.contains(&id) {
            ids.push(id);
        }
    }
    Ok(ids)
}

/// The `annotations` of a merge patch that notes exactly `ids`.
pub fn patch(ids: &[String]) -> Value {
    let later = ids.get(1..).filter(|later| !later.is_empty());
    json!({NODE_ID: ids.first(), LATER_NODE_IDS: later.map(|later| json!(later).to_string())})
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_annotations_give_each_id_once_and_never_an_empty_one() {
        let too_many = json!((0..MAX_NODE_IDS).map(|id| id.to_string()).collect::<Vec<_>>()).to_string();
        for (annotations, expected) in [
            (json!({}), Ok("")),
            (json!({NODE_ID: ""}), Ok("")),
            (json!({NODE_ID: "a,b"}), Ok("a,b")),
            (json!({NODE_ID: "b", LATER_NODE_IDS: r#"["b", "", "c"]"#}), Ok("b c")),
            (json!({LATER_NODE_IDS: r#"["b"]"#}), Ok("b")),
            (json!({NODE_ID: "a", LATER_NODE_IDS: "b"}), Err(UnreadableNodeIds)),
            (json!({NODE_ID: "a", LATER_NODE_IDS: too_many}), Err(UnreadableNodeIds)),
        ] {
            let ids = take(&mut serde_json::from_value(annotations.clone()).unwrap());
            assert_eq!(ids.map(|ids| ids.join(" ")), expected.map(String::from), "{annotations}");
        }
    }

    #[test]
    fn upstreams_annotation_holds_one_id_however_many_are_noted() {
        assert_eq!(patch(&["a".into()]), json!({NODE_ID: "a", LATER_NODE_IDS: null}));
        assert_eq!(patch(&["a", "b", "c"].map(String::from)), json!({NODE_ID: "a", LATER_NODE_IDS: r#"["b","c"]"#}));
    }
}
