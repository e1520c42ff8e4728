//! Asks the driver for one target's capacity, and writes the answer to its CSIStorageCapacity.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use outrigger_common::{
    cluster::{
        StringMap,
        api::{Api, ApiError, Subresource},
    },
    controller::Driver,
    driver::{CallError, Origin},
};
use outrigger_proto::csi::GetCapacityRequest;
use serde_json::{Value, json};

use super::{
    inventory::Inventory,
    plan::{Desired, Write},
    record::Target,
};

#[derive(Debug, thiserror::Error)]
pub enum RefreshError {
    #[error("GetCapacity failed: {0}")]
    Driver(#[from] CallError),
    #[error("cannot write the CSIStorageCapacity: {0}")]
    Api(#[from] ApiError),
}

pub struct Refresher {
    pub driver: Driver,
    pub namespace: String,
    pub labels: StringMap,
    pub owner: Option<OwnerReference>,
}

impl Refresher {
    pub async fn refresh(&self, api: &Api, inventory: &Inventory, target: &Target) -> Result<(), RefreshError> {
        let Some(class) = inventory.classes.get(target.class()) else { return Ok(()) };
        let Some(segment) = inventory.nodes.segment(target.segment()) else { return Ok(()) };
        let request = GetCapacityRequest {
            parameters: class.parameters.clone(),
            accessible_topology: Some(segment.to_csi()),
            ..Default::default()
        };
        let desired = Desired {
            class: target.class(),
            segment: &segment,
            sizes: self.driver.call(Origin::Native, request).await?.into(),
            labels: &self.labels,
            owner: self.owner.as_ref(),
        };
        let kind = inventory.objects.kind();
        match desired.write(inventory.object_for(target)) {
            Write::Nothing => {}
            Write::Create(object) => {
                // k8s-openapi has no type for v1beta1, whose fields are the same.
                let mut object = json!(object);
                object["apiVersion"] = kind.api_version.into();
                inventory.objects.create(api, &self.namespace, &object).await?;
            }
            Write::Update(key) => {
                let edit = |object: &mut Value| {
                    desired.apply_to(object);
                    true
                };
                inventory.objects.send(&key, api.edit(kind, &key, Subresource::None, edit)).await?;
            }
        }
        Ok(())
    }
}
