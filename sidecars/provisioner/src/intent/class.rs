//! What a StorageClass yields for one claim.

use anyhow::{Context, bail};
use outrigger_common::{
    cluster::StringMap,
    migration::Plugin,
    storage::{FS_TYPE, RESERVED_PREFIX, StorageClass},
};

use super::secrets::{self, Names, Secrets};

/// A StorageClass, translated to CSI if it names the in-tree plugin that the driver replaces.
pub struct ResolvedClass {
    pub class: StorageClass,
    pub in_tree: bool,
}

impl ResolvedClass {
    pub fn of(class: &StorageClass, plugin: Option<&dyn Plugin>) -> anyhow::Result<Self> {
        let mut class = class.clone();
        let plugin = plugin.filter(|plugin| plugin.in_tree_name() == class.provisioner);
        if let Some(plugin) = plugin {
            plugin.class_to_csi(&mut class).context("failed to translate storage class")?;
        }
        Ok(Self { class, in_tree: plugin.is_some() })
    }

    pub fn fs_type(&self, default: &str) -> anyhow::Result<String> {
        let mut given =
            self.class.parameters.iter().filter(|(key, _)| *key == FS_TYPE || key.eq_ignore_ascii_case("fstype"));
        match (given.next(), given.next()) {
            (Some((one, _)), Some((other, _))) => {
                bail!("the class gives the filesystem twice, as {one} and as {other}")
            }
            (Some((_, fs_type)), None) if !fs_type.is_empty() => Ok(fs_type.clone()),
            _ => Ok(default.into()),
        }
    }

    /// The parameters that are meant for the driver.
    pub fn parameters(&self) -> anyhow::Result<StringMap> {
        let (reserved, plain): (StringMap, StringMap) =
            self.class.parameters.clone().into_iter().partition(|(key, _)| key.starts_with(RESERVED_PREFIX));
        if let Some(key) = reserved.keys().find(|key| *key != FS_TYPE && !secrets::is_parameter(key)) {
            bail!("the class has the unknown parameter {key:?} in the reserved namespace {RESERVED_PREFIX}");
        }
        Ok(plain)
    }

    pub fn secrets(&self, names: &Names) -> anyhow::Result<Secrets> {
        Secrets::resolve(&self.class.parameters, names)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolved(parameters: &[(&str, &str)]) -> ResolvedClass {
        let parameters = parameters.iter().map(|(key, value)| ((*key).into(), (*value).into())).collect();
        ResolvedClass::of(&StorageClass { parameters, ..StorageClass::default() }, None).unwrap()
    }

    #[test]
    fn the_filesystem_is_given_once_in_either_spelling() {
        let fs_type = |parameters| resolved(parameters).fs_type("ext4").ok();
        assert_eq!(
            [fs_type(&[]), fs_type(&[(FS_TYPE, "")]), fs_type(&[("FSType", "xfs")])].map(Option::unwrap),
            ["ext4", "ext4", "xfs"]
        );
        assert_eq!(fs_type(&[(FS_TYPE, "xfs"), ("fstype", "xfs")]), None);
    }

    #[test]
    fn known_reserved_keys_are_stripped_and_others_refused() {
        let keys = [
            FS_TYPE,
            "csi.storage.k8s.io/secret-name",
            "csi.storage.k8s.io/node-expand-secret-namespace",
            "csiProvisionerSecretName",
            "fstype",
        ];
        assert_eq!(
            resolved(&keys.map(|key| (key, "v"))).parameters().unwrap().into_keys().collect::<Vec<_>>(),
            keys[3..]
        );
        let error = resolved(&[("csi.storage.k8s.io/snapshotter-secret-name", "v")]).parameters().unwrap_err();
        assert!(error.to_string().contains("snapshotter-secret-name"));
    }
}
