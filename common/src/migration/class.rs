//! Rules for StorageClasses that several plugins share.

use super::{
    error::{Result, invalid},
    topology::ZONE_KEYS,
};
use crate::storage::{FS_TYPE, StorageClass, TopologyLabel, TopologyTerm};

/// Removes `key`, which is in lower case, however the class spells it.
pub fn take_parameter(class: &mut StorageClass, key: &str) -> Option<String> {
    class.parameters.extract_if(.., |found, _| found.eq_ignore_ascii_case(key)).last().map(|(_, value)| value)
}

pub fn rename_fs_type(class: &mut StorageClass) {
    if let Some(fs_type) = take_parameter(class, "fstype") {
        class.parameters.insert(FS_TYPE.into(), fs_type);
    }
}

pub fn zone_parameters_to_topology(class: &mut StorageClass, driver_key: &str) -> Result<()> {
    let one = take_parameter(class, "zone").map(|zone| vec![zone]);
    let many = take_parameter(class, "zones").map(|zones| zones.split(',').map(String::from).collect());
    let Some(values) = many.or(one) else { return Ok(()) };
    if !class.allowed_topologies.is_empty() {
        return Err(invalid("parameters.zone", &values.join(","), "cannot be given together with allowedTopologies"));
    }
    let match_label_expressions = vec![TopologyLabel { key: driver_key.into(), values }];
    class.allowed_topologies = vec![TopologyTerm { match_label_expressions }];
    Ok(())
}

pub fn allowed_labels(class: &mut StorageClass) -> impl Iterator<Item = &mut TopologyLabel> {
    class.allowed_topologies.iter_mut().flat_map(|term| &mut term.match_label_expressions)
}

pub fn rename_allowed_zones(class: &mut StorageClass, driver_key: &str) {
    for label in allowed_labels(class).filter(|label| ZONE_KEYS.contains(&label.key.as_str())) {
        label.key = driver_key.into();
    }
}
