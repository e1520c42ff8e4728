//! Warns once on a claim whose request this resizer can never serve.
//!
//! Upstream ignores such a claim, so its status is left as it is.

use outrigger_common::{
    cluster::{Key, fingerprint, queue::PerKey},
    driver::Origin,
    storage::annotation::SELECTED_NODE,
};

use crate::{
    context::Context,
    records::{ClaimRecord, VolumeRecord},
    step::{MODIFY_FAILED, RESIZE_FAILED},
};

/// What the driver and the feature gates allow.
pub struct Support {
    pub driver: String,
    pub driver_expands: bool,
    pub driver_modifies: bool,
    pub modify_gate: bool,
}

/// The reason and the message of a warning.
type Warning = (&'static str, String);

impl Support {
    /// `is_per_node` stands for `--node-deployment`.
    fn warnings(&self, claim: &ClaimRecord, volume: &VolumeRecord, is_per_node: bool) -> Vec<Warning> {
        let driver = &self.driver;
        let no_node = (is_per_node && has_no_node(claim, volume)).then(|| {
            format!(
                "each resizer serves one node, but the PV has no node affinity and the claim has no {SELECTED_NODE}"
            )
        });
        let mut warnings = Vec::new();

        let cannot_expand = if self.driver_expands {
            no_node.clone()
        } else {
            Some(format!("the driver {driver} does not have the capability EXPAND_VOLUME"))
        };
        if let Some(why) = cannot_expand
            && claim.wants_expansion()
            && volume.is_expanded_by(driver, claim)
        {
            warnings.push((RESIZE_FAILED, format!("cannot expand {} to {}: {why}", claim.volume, claim.requested)));
        }

        let cannot_modify = if !self.driver_modifies {
            Some(format!("the driver {driver} does not have the capability MODIFY_VOLUME"))
        } else if !self.modify_gate {
            Some("the resizer's feature gate VolumeAttributesClass is off".into())
        } else if volume.origin != Origin::Native {
            Some("an in-tree PV cannot be modified".into())
        } else {
            no_node
        };
        let class = &claim.wanted_class;
        if let Some(why) = cannot_modify
            && !class.is_empty()
            && *class != claim.status.current_class
        {
            let message = format!("cannot change {} to the VolumeAttributesClass {class:?}: {why}", claim.volume);
            warnings.push((MODIFY_FAILED, message));
        }
        warnings
    }
}

fn has_no_node(claim: &ClaimRecord, volume: &VolumeRecord) -> bool {
    !volume.has_node_affinity && claim.selected_node.is_none()
}

pub struct Reporter {
    context: Context,
    support: Support,
    /// The fingerprints of each claim's current warnings, which have been recorded.
    reported: PerKey<Vec<u64>>,
}

impl Reporter {
    pub fn new(context: &Context, support: Support) -> Self {
        Self { context: context.clone(), support, reported: PerKey::default() }
    }

    /// Records the warnings that are new for the claim `key`. Call it when the claim or its PV has changed.
    pub fn check(&self, key: &Key) {
        let context = &self.context;
        let (before, mut current) = (self.reported.get(key), Vec::new());
        if let Some((reference, claim, volume)) = context.claim_and_volume(key)
            && (context.serves(&claim, &volume) || has_no_node(&claim, &volume))
        {
            for (reason, message) in self.support.warnings(&claim, &volume, context.node.is_some()) {
                let id = fingerprint((&claim.uid, &message));
                if !before.contains(&id) {
                    tracing::warn!(object = %key, err = message, "The claim's request cannot be served");
                    context.term.events.warning(&reference, reason, &message);
                }
                current.push(id);
            }
        }
        self.reported.set(key, current);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::records::fixtures;

    struct Case {
        support: Support,
        claim: ClaimRecord,
        volume: VolumeRecord,
        is_per_node: bool,
    }

    #[test]
    fn only_a_request_that_cannot_be_served_gets_a_warning_and_it_names_the_cause() {
        type Row = (fn(&mut Case), &'static [(&'static str, &'static str)]);
        let rows: [Row; 12] = [
            (|_| {}, &[]),
            (|it| it.support.driver_expands = false, &[(RESIZE_FAILED, "EXPAND_VOLUME")]),
            (|it| (it.support.driver_expands, it.claim.status.capacity) = (false, it.claim.requested), &[]),
            (|it| (it.support.driver_expands, it.claim.uid) = (false, "successor".into()), &[]),
            (|it| it.support.driver_modifies = false, &[(MODIFY_FAILED, "MODIFY_VOLUME")]),
            (|it| (it.support.driver_modifies, it.claim.status.current_class) = (false, "fast".into()), &[]),
            (|it| (it.support.driver_modifies, it.claim.wanted_class) = (false, String::new()), &[]),
            (|it| it.support.modify_gate = false, &[(MODIFY_FAILED, "feature gate")]),
            (|it| it.volume.origin = Origin::Migrated, &[(MODIFY_FAILED, "in-tree")]),
            (|it| it.is_per_node = true, &[(RESIZE_FAILED, "no node affinity"), (MODIFY_FAILED, "no node affinity")]),
            (|it| (it.is_per_node, it.volume.has_node_affinity) = (true, true), &[]),
            (|it| (it.is_per_node, it.claim.selected_node) = (true, Some("n".into())), &[]),
        ];
        for (row, (change, expected)) in rows.into_iter().enumerate() {
            let status = json!({"capacity": {"storage": "1"}, "currentVolumeAttributesClassName": "slow"});
            let mut case = Case {
                support: Support { driver: "d".into(), driver_expands: true, driver_modifies: true, modify_gate: true },
                claim: ClaimRecord { wanted_class: "fast".into(), ..fixtures::claim(2, status) },
                volume: fixtures::volume(1),
                is_per_node: false,
            };
            change(&mut case);
            let warnings = case.support.warnings(&case.claim, &case.volume, case.is_per_node);
            assert_eq!(warnings.len(), expected.len(), "row {row}: {warnings:?}");
            for ((reason, message), (expected_reason, cause)) in warnings.iter().zip(expected) {
                assert!(reason == expected_reason && message.contains(cause), "row {row}: {warnings:?}");
            }
        }
    }
}
