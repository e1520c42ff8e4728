//! Zones and regions in a PV's node affinity and labels.

use std::collections::BTreeSet;

use super::{Result, bad};
use crate::storage::{Requirement, SelectorTerm, Volume};

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Keys {
    pub zone: &'static str,
    pub region: &'static str,
}

pub const CURRENT: Keys = Keys { zone: "topology.kubernetes.io/zone", region: "topology.kubernetes.io/region" };
pub const BETA: Keys =
    Keys { zone: "failure-domain.beta.kubernetes.io/zone", region: "failure-domain.beta.kubernetes.io/region" };
pub const ZONE_KEYS: [&str; 2] = [CURRENT.zone, BETA.zone];
/// Joins several zones in one label.
pub const SEPARATOR: &str = "__";

/// Which generation of keys a volume uses. Its affinity counts before its labels.
pub fn keys_of(volume: &Volume) -> Keys {
    let in_affinity = |keys: &Keys| requirements(volume).any(|requirement| requirement.key == keys.zone);
    let in_labels = |keys: &Keys| volume.metadata.labels.contains_key(keys.zone);
    let generations = || [CURRENT, BETA].into_iter();
    generations().find(in_affinity).or_else(|| generations().find(in_labels)).unwrap_or(CURRENT)
}

fn requirements(volume: &Volume) -> impl Iterator<Item = &Requirement> {
    volume.spec.affinity().iter().flat_map(|term| &term.match_expressions)
}

fn terms(volume: &mut Volume) -> &mut [SelectorTerm] {
    volume.spec.node_affinity.as_mut().map_or(&mut [], |affinity| &mut affinity.required.node_selector_terms)
}

/// Sorted, and each once.
pub fn values(volume: &Volume, key: &str) -> Vec<String> {
    let all = requirements(volume).filter(|requirement| requirement.key == key).flat_map(|found| found.values.clone());
    all.collect::<BTreeSet<_>>().into_iter().collect()
}

pub fn rename(volume: &mut Volume, from: &str, to: &str) {
    let all = terms(volume).iter_mut().flat_map(|term| &mut term.match_expressions);
    all.filter(|requirement| requirement.key == from).for_each(|requirement| requirement.key = to.into());
}

/// Moves `key` of the affinity to the driver's key; failing that, requires what the label of that name `lists`.
pub fn move_to_driver_key(volume: &mut Volume, key: &str, driver_key: &str, lists: fn(&str) -> Vec<&str>) {
    if !values(volume, key).is_empty() {
        return rename(volume, key, driver_key);
    }
    let listed = volume.metadata.labels.get(key).map(|label| lists(label)).unwrap_or_default();
    let listed: BTreeSet<_> = listed.into_iter().map(str::trim).filter(|value| !value.is_empty()).collect();
    if listed.is_empty() {
        return;
    }
    let requirement = Requirement::one_of(driver_key, listed.into_iter().map(String::from).collect());
    if volume.spec.affinity().is_empty() {
        volume.spec.set_affinity(vec![SelectorTerm::default()]);
    }
    terms(volume).iter_mut().for_each(|term| term.match_expressions.push(requirement.clone()));
}

pub fn to_csi(volume: &mut Volume, driver_key: &str) {
    let keys = keys_of(volume);
    move_to_driver_key(volume, keys.zone, driver_key, |label| label.split(SEPARATOR).collect());
    if keys == BETA && !values(volume, BETA.region).is_empty() {
        rename(volume, BETA.region, CURRENT.region);
    }
}

pub type RegionOfZone = fn(&str) -> Option<String>;

/// `region_of` is for clouds whose zones tell their region.
pub fn to_in_tree(volume: &mut Volume, driver_key: &str, region_of: Option<RegionOfZone>) -> Result<()> {
    let keys = keys_of(volume);
    rename(volume, driver_key, keys.zone);
    if let Some(region_of) = region_of {
        for term in terms(volume).iter_mut().map(|term| &mut term.match_expressions) {
            if term.iter().all(|requirement| requirement.key != keys.region) {
                let zones =
                    term.iter().filter(|requirement| requirement.key == keys.zone).flat_map(|found| &found.values);
                let region = one_region(zones.map(String::as_str), region_of)?;
                term.push(Requirement::one_of(keys.region, vec![region]));
            }
        }
        if let [region] = values(volume, keys.region).as_slice() {
            label_unless_set(volume, keys.region, region);
        }
    }
    let zones = values(volume, keys.zone);
    if !zones.is_empty() {
        label_unless_set(volume, keys.zone, &zones.join(SEPARATOR));
    }
    Ok(())
}

pub fn label_unless_set(volume: &mut Volume, key: &str, value: &str) {
    volume.metadata.labels.entry(key.into()).or_insert_with(|| value.into());
}

pub fn one_region<'a>(zones: impl IntoIterator<Item = &'a str>, region_of: RegionOfZone) -> Result<String> {
    let mut agreed = None;
    for zone in zones {
        let region = region_of(zone).ok_or_else(|| bad("zone", zone, "does not tell its region"))?;
        if *agreed.get_or_insert_with(|| region.clone()) != region {
            return Err(bad("zone", zone, "is in another region than the other zones"));
        }
    }
    agreed.ok_or_else(|| bad("zone", "", "is missing from a node affinity term"))
}
