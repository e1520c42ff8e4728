//! The permissions that the resizer uses.

use k8s_openapi::api::core::v1::Pod;
use outrigger_common::{
    cluster::{
        Kind, Object,
        api::{Need, Rule, When},
    },
    storage::{PersistentVolume, PersistentVolumeClaim, VolumeAttributesClass},
};

use crate::options::{Options, VOLUME_ATTRIBUTES_CLASS};

const STOPS: &str = "no volume is expanded or modified";

pub fn rules(options: &Options) -> Vec<Rule> {
    let mut rules = vec![
        Rule::new(Need::ToStart, STOPS)
            .on(PersistentVolumeClaim::KIND, "list watch")
            .on(PersistentVolume::KIND, "list watch"),
        Rule::status(Need::ToStart, PersistentVolumeClaim::KIND, STOPS),
        Rule::new(Need::ToWork, "no expansion or modification finishes").on(PersistentVolume::KIND, "patch"),
        Rule::secrets(),
        Rule::reads_through_stores(&[PersistentVolume::KIND]),
        Rule::new(
            Need::Optional,
            "each claim is listed by name instead, and PVs keep the annotation of AnnotateFsResize",
        )
        .on(PersistentVolumeClaim::KIND, "get"),
        Rule::events(Need::Optional),
    ];
    if options.common.gates.is_on(VOLUME_ATTRIBUTES_CLASS) {
        let rule = Rule::new(Need::Optional, "volumes are not modified");
        rules.push(rule.on(VolumeAttributesClass::KIND, "list watch").when(When::OnRequest));
    }
    if options.handle_in_use_error {
        let consequence = "an expansion that was refused as in use is retried without waiting for the pods";
        rules.push(Rule::new(Need::Optional, consequence).on(Kind::of::<Pod>(), "list watch").when(When::OnRequest));
    }
    rules
}
