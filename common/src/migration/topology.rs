//! Zones and regions in a PV's node affinity and labels.

use std::collections::BTreeSet;

use super::error::{Result, invalid};
use crate::storage::{PersistentVolume, Requirement, SelectorTerm};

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

/// Whether a PV uses the current keys or the beta ones. Its node affinity decides, or else its labels.
pub fn keys_of(volume: &PersistentVolume) -> Keys {
    let in_affinity = |keys: &Keys| requirements(volume).any(|requirement| requirement.key == keys.zone);
    let in_labels = |keys: &Keys| volume.metadata.labels.contains_key(keys.zone);
    let generations = || [CURRENT, BETA].into_iter();
    generations().find(in_affinity).or_else(|| generations().find(in_labels)).unwrap_or(CURRENT)
}

fn requirements(volume: &PersistentVolume) -> impl Iterator<Item = &Requirement> {
    volume.spec.affinity().iter().flat_map(|term| &term.match_expressions)
}

fn terms(volume: &mut PersistentVolume) -> &mut [SelectorTerm] {
    volume.spec.node_affinity.as_mut().map_or(&mut [], |affinity| &mut affinity.required.node_selector_terms)
}

/// The values that a PV's node affinity gives `key`, sorted and without repeats.
pub fn values(volume: &PersistentVolume, key: &str) -> Vec<String> {
    let all = requirements(volume).filter(|requirement| requirement.key == key).flat_map(|found| found.values.clone());
    all.collect::<BTreeSet<_>>().into_iter().collect()
}

pub fn rename(volume: &mut PersistentVolume, from: &str, to: &str) {
    let all = terms(volume).iter_mut().flat_map(|term| &mut term.match_expressions);
    all.filter(|requirement| requirement.key == from).for_each(|requirement| requirement.key = to.into());
}

/// Renames `key` to `driver_key` in a PV's node affinity. If only a label has `key`, every term gets a requirement
/// for the values that `split` finds in that label.
pub fn move_to_driver_key(volume: &mut PersistentVolume, key: &str, driver_key: &str, split: fn(&str) -> Vec<&str>) {
    if !values(volume, key).is_empty() {
        return rename(volume, key, driver_key);
    }
    let listed = volume.metadata.labels.get(key).map(|label| split(label)).unwrap_or_default();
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

/// Gives a PV's node affinity the driver's zone key, and the current region key in place of the beta one.
pub fn to_csi(volume: &mut PersistentVolume, driver_key: &str) {
    let keys = keys_of(volume);
    move_to_driver_key(volume, keys.zone, driver_key, |label| label.split(SEPARATOR).collect());
    if keys == BETA && !values(volume, BETA.region).is_empty() {
        rename(volume, BETA.region, CURRENT.region);
    }
}

pub type RegionOfZone = fn(&str) -> Option<String>;

/// Gives a new PV the standard zone key, in its node affinity and its labels. With `region_of`, which derives a
/// region from a zone's name, it gets the region key too.
pub fn to_in_tree(volume: &mut PersistentVolume, driver_key: &str, region_of: Option<RegionOfZone>) -> Result<()> {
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

pub fn label_unless_set(volume: &mut PersistentVolume, key: &str, value: &str) {
    volume.metadata.labels.entry(key.into()).or_insert_with(|| value.into());
}

/// The region that all of `zones` are in.
pub fn one_region<'a>(zones: impl IntoIterator<Item = &'a str>, region_of: RegionOfZone) -> Result<String> {
    let mut agreed = None;
    for zone in zones {
        let region = region_of(zone).ok_or_else(|| invalid("zone", zone, "does not tell its region"))?;
        if *agreed.get_or_insert_with(|| region.clone()) != region {
            return Err(invalid("zone", zone, "is in another region than the other zones"));
        }
    }
    agreed.ok_or_else(|| invalid("zone", "", "is missing from a node affinity term"))
}
