//! The annotations that note the node IDs on which a VolumeAttachment's volume may be published.

use outrigger_common::cluster::StringMap;
use serde_json::{Value, json};

/// Holds the latest ID, as upstream leaves it. Upstream unpublishes from this one alone if the CSINode is gone.
pub const NODE_ID: &str = "csi.alpha.kubernetes.io/node-id";
/// Holds the former IDs as a JSON list, and is absent unless the node's ID has changed.
pub const FORMER_NODE_IDS: &str = "attacher.outrigger/former-node-ids";
/// An attachment with this list has its oldest ID in [`NODE_ID`]. The list is read, and never written.
pub const LATER_NODE_IDS: &str = "attacher.outrigger/later-node-ids";
pub const MAX_NODE_IDS: usize = 32;

/// The noted IDs, oldest first.
pub type NodeIds = Result<Vec<String>, UnreadableNodeIds>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[error("the annotation {0} is not a JSON list of fewer than {MAX_NODE_IDS} strings")]
pub struct UnreadableNodeIds(&'static str);

/// Removes the annotations from `annotations`, and reads them.
pub fn take(annotations: &mut StringMap) -> NodeIds {
    let former = take_list(annotations, FORMER_NODE_IDS);
    let single = annotations.remove(NODE_ID);
    let later = take_list(annotations, LATER_NODE_IDS);
    let mut ids = Vec::new();
    for id in former?.into_iter().chain(single).chain(later?) {
        // An empty `node_id` would ask the driver to unpublish the volume from every node.
        if !id.is_empty() {
            ids.retain(|known| *known != id);
            ids.push(id);
        }
    }
    Ok(ids)
}

fn take_list(annotations: &mut StringMap, name: &'static str) -> NodeIds {
    let Some(list) = annotations.remove(name) else { return Ok(Vec::new()) };
    let ids = serde_json::from_str::<Vec<String>>(&list).ok();
    ids.filter(|ids| ids.len() < MAX_NODE_IDS).ok_or(UnreadableNodeIds(name))
}

/// The `annotations` of a merge patch that notes exactly `ids`.
pub fn patch(ids: &[String]) -> Value {
    let former = ids.split_last().map(|(_, former)| former).filter(|former| !former.is_empty());
    json!({NODE_ID: ids.last(), FORMER_NODE_IDS: former.map(|former| json!(former).to_string()), LATER_NODE_IDS: null})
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
            (json!({NODE_ID: "a", LATER_NODE_IDS: "b"}), Err(UnreadableNodeIds(LATER_NODE_IDS))),
            (json!({NODE_ID: "a", FORMER_NODE_IDS: too_many}), Err(UnreadableNodeIds(FORMER_NODE_IDS))),
            (json!({NODE_ID: "a", FORMER_NODE_IDS: r#"["a", "b"]"#}), Ok("b a")),
        ] {
            let ids = take(&mut serde_json::from_value(annotations.clone()).unwrap());
            assert_eq!(ids.map(|ids| ids.join(" ")), expected.map(String::from), "{annotations}");
        }
    }

    #[test]
    fn upstreams_annotation_holds_the_latest_id_however_many_are_noted() {
        assert_eq!(patch(&["a".into()]), json!({NODE_ID: "a", FORMER_NODE_IDS: null, LATER_NODE_IDS: null}));
        assert_eq!(
            patch(&["a", "b", "c"].map(String::from)),
            json!({NODE_ID: "c", FORMER_NODE_IDS: r#"["a","b"]"#, LATER_NODE_IDS: null})
        );
    }
}
