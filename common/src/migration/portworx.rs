//! Portworx.

use super::{class, error::Result, plugin::Plugin};
use crate::{
    cluster::secrets::SecretRef,
    storage::{AccessMode, CsiSource, PersistentVolume, PersistentVolumeSpec, StorageClass},
};

const SECRET_NAME: &str = "openstorage.io/auth-secret-name";
const SECRET_NAMESPACE: &str = "openstorage.io/auth-secret-namespace";
const SECRET_USES: [&str; 6] =
    ["provisioner", "controller-publish", "controller-expand", "node-stage", "node-publish", "node-expand"];

pub struct Portworx;

impl Plugin for Portworx {
    fn in_tree_name(&self) -> &'static str {
        "kubernetes.io/portworx-volume"
    }

    fn driver(&self) -> &'static str {
        "pxd.portworx.com"
    }

    fn owns(&self, spec: &PersistentVolumeSpec) -> bool {
        spec.portworx_volume.is_some()
    }

    fn class_to_csi(&self, class: &mut StorageClass) -> Result<()> {
        for (key, half) in [(SECRET_NAME, "name"), (SECRET_NAMESPACE, "namespace")] {
            if let Some(value) = class::take_parameter(class, key) {
                let keys = SECRET_USES.map(|usage| format!("csi.storage.k8s.io/{usage}-secret-{half}"));
                class.parameters.extend(keys.map(|key| (key, value.clone())));
            }
        }
        class.provisioner = self.driver().into();
        Ok(())
    }

    fn take_source(&self, volume: &mut PersistentVolume) -> Result<CsiSource> {
        let disk = volume.spec.portworx_volume.take().unwrap_or_default();
        let halves = volume.metadata.annotation(SECRET_NAME).zip(volume.metadata.annotation(SECRET_NAMESPACE));
        let secret = halves.map(|(name, namespace)| SecretRef { name: name.into(), namespace: namespace.into() });
        Ok(CsiSource {
            volume_handle: disk.volume_id,
            fs_type: disk.fs_type,
            controller_publish_secret_ref: secret.clone(),
            controller_expand_secret_ref: secret.clone(),
            node_stage_secret_ref: secret.clone(),
            node_publish_secret_ref: secret.clone(),
            node_expand_secret_ref: secret,
            ..CsiSource::default()
        })
    }

    fn put_source(&self, volume: &mut PersistentVolume, csi: CsiSource) -> Result<()> {
        volume.spec.portworx_volume = Some(Box::new(csi.into()));
        Ok(())
    }

    fn inline_identity(&self, in_tree: &PersistentVolumeSpec, csi: &CsiSource) -> (String, AccessMode) {
        let read_only = in_tree.portworx_volume.as_ref().is_some_and(|disk| disk.read_only);
        let mode = if read_only { AccessMode::ReadOnlyMany } else { AccessMode::ReadWriteOnce };
        (format!("{}-{}", self.driver(), csi.volume_handle), mode)
    }
}
