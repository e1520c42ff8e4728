//! Where a volume must be reachable, and where it should preferably be.

use std::{
    cmp::Ordering,
    fmt,
    sync::{Arc, OnceLock},
};

use anyhow::{Context, ensure};
use outrigger_common::{
    cluster::{Key, StringMap},
    storage::TopologyTerm,
};
use outrigger_proto::csi::{Topology, TopologyRequirement};
use serde::{Deserialize, Serialize};

use crate::digest::digest;

/// The limit on the segments that `allowedTopologies` expands to. No driver would accept a request with more.
const MAX_ALLOWED: usize = 100_000;

/// The flags `--strict-topology` and `--immediate-topology`.
#[derive(Clone, Copy, Default)]
pub struct Rules {
    pub strict: bool,
    pub immediate: bool,
}

/// Topology keys with their values, in key order.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Segment(Vec<(String, String)>);

impl From<StringMap> for Segment {
    fn from(labels: StringMap) -> Self {
        Self(labels.into_iter().collect())
    }
}

/// This is upstream's order, which decides the zone that each member of a StatefulSet prefers.
impl Ord for Segment {
    fn cmp(&self, other: &Self) -> Ordering {
        (self.0.len(), &self.0).cmp(&(other.0.len(), &other.0))
    }
}

impl PartialOrd for Segment {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl fmt::Display for Segment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(","))
    }
}

impl Segment {
    /// The segment as a label selector. Labels hold no `,` or `=`, so no two segments have the same.
    pub fn id(&self) -> Key {
        self.to_string().as_str().into()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The part of the segment with these keys, if it has them all.
    pub fn narrowed_to(&self, keys: &[String]) -> Option<Self> {
        let pairs: Vec<_> = self.0.iter().filter(|(key, _)| keys.contains(key)).cloned().collect();
        (pairs.len() == keys.len()).then_some(Self(pairs))
    }

    pub fn labels(&self) -> StringMap {
        self.0.iter().cloned().collect()
    }

    pub fn keys(&self) -> Vec<String> {
        self.0.iter().map(|(key, _)| key.clone()).collect()
    }

    pub fn to_csi(&self) -> Topology {
        Topology { segments: self.labels() }
    }

    /// Whether a node in the segment `node` is also in this one.
    pub fn fits(&self, node: &Self) -> bool {
        self.0.iter().all(|pair| node.0.contains(pair))
    }
}

/// A sorted list without duplicates. It can name thousands of nodes, so intents share it and compare its digest.
#[derive(Debug, Default)]
pub struct Segments {
    pub list: Vec<Segment>,
    pub digest: String,
    /// The form in which the journal stores it, once that has been needed.
    pub packed: OnceLock<String>,
}

impl Segments {
    pub fn new(mut list: Vec<Segment>) -> Arc<Self> {
        list.sort_unstable();
        list.dedup();
        Arc::new(Self { digest: digest(&serde_json::to_vec(&list).unwrap_or_default()), list, packed: OnceLock::new() })
    }
}

/// A request's `accessibility_requirements`. The preferred list is the requisite one, rotated.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Placement {
    /// The digest of `segments`.
    pub requisite: String,
    /// Where in the list the preferred order starts.
    pub first: usize,
    #[serde(skip)]
    pub segments: Arc<Segments>,
}

impl PartialEq for Placement {
    fn eq(&self, other: &Self) -> bool {
        (&self.requisite, self.first) == (&other.requisite, other.first)
    }
}

impl Placement {
    /// Whether a volume in the most preferred place could be reached from a node in this segment.
    pub fn prefers(&self, node: &Segment) -> bool {
        self.segments.list.get(self.first).is_some_and(|first| first.fits(node))
    }

    /// Whether `other` still offers the place that this prefers most.
    pub fn is_offered_by(&self, other: &Self) -> bool {
        self.segments.list.get(self.first).is_none_or(|first| other.segments.list.contains(first))
    }

    pub fn to_csi(&self) -> TopologyRequirement {
        let requisite: Vec<_> = self.segments.list.iter().map(Segment::to_csi).collect();
        let mut preferred = requisite.clone();
        preferred.rotate_left(self.first.min(requisite.len()));
        TopologyRequirement { requisite, preferred }
    }
}

/// Expands a StorageClass's `allowedTopologies` into every combination of each term's values.
pub fn allowed(terms: &[TopologyTerm]) -> anyhow::Result<Vec<Segment>> {
    let mut all = Vec::new();
    for term in terms.iter().filter(|term| !term.match_label_expressions.is_empty()) {
        let mut combinations = vec![StringMap::new()];
        for label in &term.match_label_expressions {
            let count = all.len() + combinations.len() * label.values.len();
            ensure!(count <= MAX_ALLOWED, "allowedTopologies has more than {MAX_ALLOWED} combinations");
            let mut longer = Vec::new();
            for base in &combinations {
                for value in &label.values {
                    let mut combination = base.clone();
                    combination.insert(label.key.clone(), value.clone());
                    longer.push(combination);
                }
            }
            combinations = longer;
        }
        all.extend(combinations.into_iter().map(Segment::from));
    }
    Ok(all)
}

/// Chooses the topology to ask for, if any. `selected` is the selected node's segment. `cluster` gives the segments of
/// all nodes, and is called only if neither that node nor the StorageClass decides.
pub fn place(
    claim_name: &str,
    selected: Option<&Segment>,
    allowed: Vec<Segment>,
    rules: Rules,
    cluster: impl FnOnce() -> anyhow::Result<Arc<Segments>>,
) -> anyhow::Result<Option<Placement>> {
    let outside = |node: &Segment| format!("the selected node's topology {node} is not among the allowed ones");
    let segments = match selected {
        Some(node) if rules.strict => {
            ensure!(allowed.is_empty() || allowed.iter().any(|segment| segment.fits(node)), outside(node));
            Segments::new(vec![node.clone()])
        }
        _ if !allowed.is_empty() => Segments::new(allowed),
        None if !rules.immediate => return Ok(None),
        _ => cluster()?,
    };
    ensure!(!segments.list.is_empty(), "no node has both topology keys of the driver in its CSINode and their labels");
    let first = match selected {
        Some(node) => segments.list.iter().position(|segment| segment.fits(node)).with_context(|| outside(node))?,
        None => preferred_zone_number(claim_name) as usize % segments.list.len(),
    };
    Ok(Some(Placement { requisite: segments.digest.clone(), first, segments }))
}

/// Sends a StatefulSet's members to successive zones, and one member's claims to the same zone.
fn preferred_zone_number(claim_name: &str) -> u32 {
    // A StatefulSet names its claims `<template>-<set>-<ordinal>`.
    let (mut set, mut ordinal) = (claim_name, 0);
    if let Some((rest, last)) = claim_name.rsplit_once('-')
        && let Ok(number) = last.parse()
    {
        set = rest.rsplit_once('-').map_or(rest, |(_, set)| set);
        ordinal = number;
    }
    let fnv1 = set.bytes().fold(0x811c_9dc5_u32, |hash, byte| hash.wrapping_mul(0x0100_0193) ^ u32::from(byte));
    fnv1.wrapping_add(ordinal)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn segments(text: &str) -> Vec<Segment> {
        let pair = |pair: &str| pair.split_once('=').map(|(key, value)| (key.into(), value.into())).unwrap();
        text.split_whitespace().map(|segment| segment.split(',').map(pair).collect::<StringMap>().into()).collect()
    }

    /// The preferred order, which also shows the requisite list.
    fn preferred(claim: &str, node: &str, allowed: &str, rules: Rules) -> Option<String> {
        let cluster = || Ok(Segments::new(segments("z=c z=a z=b z=a")));
        let placement = place(claim, segments(node).first(), segments(allowed), rules, cluster).ok()?;
        let order = placement.map(|placement| placement.to_csi().preferred).unwrap_or_default();
        Some(
            order
                .into_iter()
                .map(|topology| Segment::from(topology.segments).to_string())
                .collect::<Vec<_>>()
                .join(" "),
        )
    }

    #[test]
    fn the_selected_node_the_class_and_the_flags_decide_the_offered_segments() {
        let (strict, default, not_immediate) =
            (Rules { strict: true, immediate: true }, Rules { strict: false, immediate: true }, Rules::default());
        for (node, allowed, rules, expected) in [
            ("r=1,z=b", "", strict, Some("r=1,z=b")),
            ("r=1,z=b", "z=a z=b", strict, Some("r=1,z=b")),
            ("z=b", "z=a", strict, None),
            ("r=1,z=b", "r=1,z=a z=c z=b z=a", default, Some("z=b z=c r=1,z=a z=a")),
            ("z=b", "r=1,z=b", default, None),
            ("z=c", "", not_immediate, Some("z=c z=a z=b")),
            ("", "z=y z=x", not_immediate, Some("z=y z=x")),
            ("", "", strict, Some("z=c z=a z=b")),
            ("", "", not_immediate, Some("")),
        ] {
            assert_eq!(preferred("myclaim", node, allowed, rules).as_deref(), expected, "{node:?} {allowed:?}");
        }
    }

    #[test]
    fn a_statefulsets_members_prefer_successive_zones() {
        assert_eq!(
            ["data-web-0", "data-web-1", "logs-web-1", "web-2"].map(preferred_zone_number),
            [0, 1, 1, 2].map(|ordinal| 1_181_096_325 + ordinal)
        );
        assert_eq!(preferred_zone_number("myclaim"), 1_862_193_917);
        assert_ne!(preferred_zone_number("a-web-4294967296"), preferred_zone_number("b-web-4294967296"));
    }

    #[test]
    fn allowed_topologies_expand_to_every_combination_up_to_a_limit() {
        let term = |labels| serde_json::from_value(json!({"matchLabelExpressions": labels})).unwrap();
        let two = term(json!([{"key": "z", "values": ["a", "b"]}, {"key": "r", "values": ["1", "2"]}]));
        let one = term(json!([{"key": "z", "values": ["c"]}]));
        assert_eq!(allowed(&[two, one]).unwrap(), segments("r=1,z=a r=2,z=a r=1,z=b r=2,z=b z=c"));
        let huge = ["a", "b"].map(|key| json!({"key": key, "values": vec!["v"; 400]}));
        assert!(allowed(&[term(json!(huge))]).is_err());
    }
}
