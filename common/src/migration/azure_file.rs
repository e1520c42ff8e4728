//! Azure File.

use super::{
    attributes::any_case,
    error::{Result, invalid},
    plugin::{HandleParts, Plugin},
};
use crate::{
    cluster::secrets::SecretRef,
    storage::{AccessMode, AzureFile, CsiSource, PersistentVolume, PersistentVolumeSpec, StorageClass},
};

const GROUP_ANNOTATION: &str = "kubernetes.io/azure-file-resource-group";
const SECRET_PREFIX: &str = "azure-storage-account-";
const SECRET_SUFFIX: &str = "-secret";

pub struct AzureFiles;

impl Plugin for AzureFiles {
    fn in_tree_name(&self) -> &'static str {
        "kubernetes.io/azure-file"
    }

    fn driver(&self) -> &'static str {
        "file.csi.azure.com"
    }

    fn owns(&self, spec: &PersistentVolumeSpec) -> bool {
        spec.azure_file.is_some()
    }

    fn class_to_csi(&self, _: &mut StorageClass) -> Result<()> {
        Ok(())
    }

    fn take_source(&self, volume: &mut PersistentVolume) -> Result<CsiSource> {
        let AzureFile { share_name, secret_name, secret_namespace, read_only } =
            *volume.spec.azure_file.take().unwrap_or_default();
        let namespace = secret_namespace.or_else(|| Some(volume.spec.claim_ref.as_ref()?.namespace.clone()));
        let namespace = namespace.filter(|namespace| !namespace.is_empty());
        let namespace =
            namespace.ok_or_else(|| invalid("azureFile.secretNamespace", "", "is needed while there is no claim"))?;
        let group = volume.metadata.annotation(GROUP_ANNOTATION).unwrap_or_default();
        let account = account_of(&secret_name).unwrap_or(&secret_name);
        Ok(CsiSource {
            volume_handle: [group, account, &share_name, &volume.metadata.name, &namespace].join("#"),
            read_only,
            volume_attributes: [("sharename".into(), share_name)].into(),
            node_stage_secret_ref: Some(SecretRef { name: secret_name, namespace }),
            ..CsiSource::default()
        })
    }

    fn put_source(&self, volume: &mut PersistentVolume, csi: CsiSource) -> Result<()> {
        let attribute = |key| any_case(&csi.volume_attributes, key).cloned();
        let mut share_name = attribute("sharename").unwrap_or_default();
        let (mut secret_name, secret_namespace) =
            match csi.node_stage_secret_ref.filter(|secret| !secret.name.is_empty()) {
                Some(secret) => (secret.name, Some(secret.namespace)),
                None => (attribute("secretname").unwrap_or_default(), attribute("secretnamespace")),
            };
        if share_name.is_empty() || secret_name.is_empty() {
            let [group, account, share] = parts(&csi.volume_handle)
                .ok_or_else(|| invalid("volumeHandle", &csi.volume_handle, "is not GROUP#ACCOUNT#SHARE"))?;
            if share_name.is_empty() {
                share_name = share.into();
            }
            if secret_name.is_empty() {
                secret_name = [SECRET_PREFIX, account, SECRET_SUFFIX].concat();
            }
            if !group.is_empty() {
                volume.metadata.annotations.insert(GROUP_ANNOTATION.into(), group.into());
            }
        }
        let secret_namespace = secret_namespace.or_else(|| Some("default".into()));
        volume.spec.azure_file =
            Some(Box::new(AzureFile { share_name, secret_name, secret_namespace, read_only: csi.read_only }));
        Ok(())
    }

    fn inline_identity(&self, _: &PersistentVolumeSpec, csi: &CsiSource) -> (String, AccessMode) {
        (csi.volume_handle.clone(), AccessMode::ReadWriteMany)
    }

    fn handle_parts<'a>(&self, handle: &'a str) -> HandleParts<'a> {
        let Some([group, account, share]) = parts(handle) else { return HandleParts::opaque(handle) };
        HandleParts { name: share, location: [group, account].map(|part| (!part.is_empty()).then_some(part)) }
    }

    /// A Secret of any other name stands in for the account in the handle, and may hold the key of any account.
    fn guesses_location(&self, in_tree: &PersistentVolumeSpec) -> bool {
        in_tree.azure_file.as_ref().is_some_and(|file| account_of(&file.secret_name).is_none())
    }
}

fn account_of(secret_name: &str) -> Option<&str> {
    let (account, _) = secret_name.split_once(SECRET_PREFIX)?.1.rsplit_once(SECRET_SUFFIX)?;
    (!account.is_empty()).then_some(account)
}

fn parts(handle: &str) -> Option<[&str; 3]> {
    handle.split('#').collect::<Vec<_>>().first_chunk().copied()
}
