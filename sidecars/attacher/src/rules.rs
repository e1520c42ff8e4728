//! The permissions that the attacher uses.

use outrigger_common::{
    cluster::{
        Object,
        api::{Need, Rule, When},
    },
    storage::{CsiNode, PersistentVolume, VolumeAttachment},
};

const STOPS: &str = "no volume is attached or detached";

pub fn rules() -> Vec<Rule> {
    vec![
        Rule::new(Need::ToStart, STOPS).on(VolumeAttachment::KIND, "list watch"),
        Rule::status(Need::ToStart, VolumeAttachment::KIND, STOPS),
        Rule::new(Need::ToStart, "a driver that attaches is never called")
            .on(VolumeAttachment::KIND, "patch")
            .on(PersistentVolume::KIND, "list watch")
            .when(When::DriverAttaches),
        Rule::new(Need::ToWork, "a PV cannot get or lose the attacher's finalizer, so its attach or deletion waits")
            .on(PersistentVolume::KIND, "patch"),
        Rule::new(Need::ToWork, "attaches fail for want of the node's ID")
            .on(CsiNode::KIND, "list watch")
            .when(When::DriverAttaches),
        Rule::secrets(),
        Rule::new(Need::Optional, "if the driver no longer attaches, its PVs keep the attacher's finalizer")
            .on(PersistentVolume::KIND, "list watch"),
        Rule::reads_through_stores(&[VolumeAttachment::KIND, PersistentVolume::KIND]),
        Rule::events(Need::Extra).when(When::OnRequest),
    ]
}
