//! Which Secret goes with a PV's `DeleteVolume`.

use anyhow::Context;
use outrigger_common::{
    cluster::{StringMap, secrets::SecretRef},
    migration::Plugin,
    storage::{PersistentVolume, StorageClass, annotation},
};

use crate::intent::{
    DELETION_SECRET,
    class::ResolvedClass,
    secrets::{self, Names},
};

pub fn class_name(volume: &PersistentVolume) -> &str {
    volume.metadata.annotation(annotation::BETA_STORAGE_CLASS).unwrap_or(&volume.spec.storage_class_name)
}

/// The PV's annotations name the Secret, and empty ones mean none. Only a PV without them uses its StorageClass's.
pub fn reference(
    volume: &PersistentVolume,
    class: Option<&StorageClass>,
    plugin: Option<&dyn Plugin>,
) -> anyhow::Result<Option<SecretRef>> {
    let (meta, [name, namespace]) = (&volume.metadata, DELETION_SECRET);
    if meta.annotation(name).and(meta.annotation(namespace)).is_some() {
        return Ok(SecretRef::from_pair(&meta.annotations, name, namespace));
    }
    let Some((class, claim)) = class.zip(volume.spec.claim_ref.as_ref()) else { return Ok(None) };
    let names = Names { volume: &meta.name, claim: &claim.key(), annotations: &StringMap::new() };
    secrets::for_provisioner(&ResolvedClass::of(class, plugin)?.class.parameters, &names)
        .context("cannot find the deletion secret")
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn the_annotations_name_the_secret_even_when_empty_and_else_the_class_does() {
        let [name, namespace] = DELETION_SECRET;
        let find = |annotations, template: &str| {
            let spec = json!({"claimRef": {"namespace": "ns", "name": "c"}});
            let volume = from_value(json!({"metadata": {"name": "pv", "annotations": annotations}, "spec": spec}));
            let parameters = json!({"csi.storage.k8s.io/secret-name": template, "csi.storage.k8s.io/secret-namespace": "${pvc.namespace}"});
            let class = from_value(json!({"parameters": parameters})).unwrap();
            let found = reference(&volume.unwrap(), Some(&class), None).ok()?;
            Some(found.map(|secret| secret.to_string()).unwrap_or_default())
        };
        assert_eq!(find(json!({name: "a", namespace: "b"}), "x").unwrap(), "b/a");
        assert_eq!(find(json!({name: "", namespace: ""}), "x").unwrap(), "");
        assert_eq!(find(json!({name: "a"}), "${pvc.name}-${pv.name}").unwrap(), "ns/c-pv");
        assert_eq!(find(json!({}), "${pvc.annotations['a']}"), None);
    }
}
