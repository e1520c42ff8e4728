//! Tells whether two handles may name one volume, although a translation can lose parts of a handle.

use std::num::NonZeroU64;

use super::{plugin::Plugin, volume::resolve};
use crate::{cluster::fingerprint, storage::PersistentVolume};

/// A hash of each part of a handle. A plugin's handles are compared without regard to case, as Azure compares them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct VolumeIdentity {
    name: NonZeroU64,
    /// Zero stands for a part that the handle does not give.
    location: [u32; 2],
}

impl VolumeIdentity {
    /// `plugin` is the in-tree plugin that the handle's driver replaces.
    pub fn of_handle(plugin: Option<&dyn Plugin>, handle: &str) -> Self {
        let Some(plugin) = plugin else {
            return Self { name: NonZeroU64::MIN | fingerprint(handle), location: [0; 2] };
        };
        let parts = plugin.handle_parts(handle);
        let hash = |part: &str| fingerprint(part.to_lowercase());
        let short_hash = |part| u32::try_from(hash(part) >> 32).unwrap_or_default() | 1;
        Self {
            name: NonZeroU64::MIN | hash(parts.name),
            location: parts.location.map(|part| part.map_or(0, short_hash)),
        }
    }

    /// None for a PV that no CSI driver can be called for.
    pub fn of(plugin: Option<&dyn Plugin>, volume: PersistentVolume) -> Option<Self> {
        let is_guessed = plugin.is_some_and(|plugin| plugin.guesses_location(&volume.spec));
        let identity = Self::of_handle(plugin, &resolve(volume).ok()?.csi.volume_handle);
        Some(if is_guessed { Self { location: [0; 2], ..identity } } else { identity })
    }

    /// Whether the two agree in every part that both give.
    pub fn may_equal(self, other: Self) -> bool {
        let mut pairs = self.location.into_iter().zip(other.location);
        self.name == other.name && pairs.all(|(ours, theirs)| ours == theirs || ours == 0 || theirs == 0)
    }

    /// What all handles of one volume have in common, for an index.
    pub fn name_hash(self) -> u64 {
        self.name.get()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;
    use crate::migration::for_driver;

    const AZURE: &str = "file.csi.azure.com";
    const GCE: &str = "pd.csi.storage.gke.io";

    #[test]
    fn handles_are_compared_in_every_part_that_both_give() {
        for (driver, one, other, expected) in [
            (AZURE, "g#a#share", "G#A#Share#pv#ns", true),
            (AZURE, "g#a#share", "#a#share", true),
            (AZURE, "g#a#share", "g##share", true),
            (AZURE, "g#a#share", "g#b#share", false),
            (AZURE, "g#a#share", "h#a#share", false),
            (AZURE, "g#a#share", "g#a#other", false),
            (GCE, "projects/p/zones/z/disks/d", "projects/UNSPECIFIED/zones/z/disks/d", true),
            (GCE, "projects/p/regions/r/disks/d", "projects/UNSPECIFIED/zones/UNSPECIFIED/disks/d", true),
            (GCE, "projects/p/zones/z/disks/d", "projects/q/zones/z/disks/d", false),
            (GCE, "projects/p/zones/z/disks/d", "projects/UNSPECIFIED/zones/y/disks/d", false),
            ("other", "a", "a", true),
            ("other", "a", "A", false),
        ] {
            let [first, second] = [one, other].map(|handle| VolumeIdentity::of_handle(for_driver(driver), handle));
            assert_eq!([first.may_equal(second), second.may_equal(first)], [expected; 2], "{one} {other}");
        }
    }

    #[test]
    fn an_in_tree_share_gives_its_account_only_by_a_secret_of_the_usual_name() {
        let may_be_in_account_a = |secret: &str| {
            let source = json!({"shareName": "share", "secretName": secret, "secretNamespace": "ns"});
            let volume = from_value(json!({"spec": {"azureFile": source}})).unwrap();
            let plugin = for_driver(AZURE);
            VolumeIdentity::of(plugin, volume).unwrap().may_equal(VolumeIdentity::of_handle(plugin, "g#a#share"))
        };
        assert!(may_be_in_account_a("azure-storage-account-a-secret") && may_be_in_account_a("login"));
        assert!(!may_be_in_account_a("azure-storage-account-b-secret"));
    }
}
