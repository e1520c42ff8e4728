//! From access modes and mount settings to CSI's `VolumeCapability`.

use outrigger_proto::csi::{
    VolumeCapability,
    volume_capability::{self, AccessType, BlockVolume, MountVolume, access_mode::Mode},
};
use serde::{Deserialize, Serialize};

use self::AccessMode::{ReadOnlyMany, ReadWriteMany, ReadWriteOnce, ReadWriteOncePod};

/// How many nodes or pods may use a volume, and whether they may write.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[expect(missing_docs, reason = "the variants are those of the Kubernetes API")]
pub enum AccessMode {
    ReadWriteOnce,
    ReadOnlyMany,
    ReadWriteMany,
    ReadWriteOncePod,
    /// A mode that is newer than this code.
    #[default]
    #[serde(other)]
    Unknown,
}

/// Whether a pod gets a mounted filesystem or a raw device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[expect(missing_docs, reason = "the variants are those of the Kubernetes API")]
pub enum VolumeMode {
    #[default]
    Filesystem,
    Block,
    /// A mode that is newer than this code. A snapshot's content may give any text as its mode.
    #[serde(other)]
    Unknown,
}

crate::string_enums!(AccessMode, VolumeMode);

/// The way in which a volume is to be used has no counterpart in CSI.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum AccessError {
    /// The access modes cannot be combined, or are not known.
    #[error("CSI has no access mode for {0:?}")]
    AccessModes(Vec<AccessMode>),
    /// The volume mode is not known.
    #[error("the volume mode is neither Filesystem nor Block")]
    VolumeMode,
}

/// How a volume is to be used. The provisioner's journal stores this as JSON.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[expect(missing_docs, reason = "the fields are those of the Kubernetes API")]
pub struct Usage {
    pub access_modes: Vec<AccessMode>,
    pub volume_mode: VolumeMode,
    pub fs_type: String,
    pub mount_options: Vec<String>,
}

impl Usage {
    /// One capability for all the modes together, as publishing and expanding take it.
    /// `single_node_multi_writer` is whether the driver has the capability of that name.
    pub fn capability(&self, single_node_multi_writer: bool) -> Result<VolumeCapability, AccessError> {
        self.capability_for(&self.access_modes, single_node_multi_writer)
    }

    /// One capability for each mode, as creating takes them.
    pub fn capabilities(&self, single_node_multi_writer: bool) -> Result<Vec<VolumeCapability>, AccessError> {
        self.access_modes.chunks(1).map(|mode| self.capability_for(mode, single_node_multi_writer)).collect()
    }

    fn capability_for(
        &self,
        modes: &[AccessMode],
        single_node_multi_writer: bool,
    ) -> Result<VolumeCapability, AccessError> {
        let mode = combined(modes, single_node_multi_writer).ok_or_else(|| AccessError::AccessModes(modes.into()))?;
        let access_type = match self.volume_mode {
            VolumeMode::Block => AccessType::Block(BlockVolume {}),
            VolumeMode::Filesystem => AccessType::Mount(MountVolume {
                fs_type: self.fs_type.clone(),
                mount_flags: self.mount_options.clone(),
                volume_mount_group: String::new(),
            }),
            VolumeMode::Unknown => return Err(AccessError::VolumeMode),
        };
        let access_mode = Some(volume_capability::AccessMode { mode: mode.into() });
        Ok(VolumeCapability { access_type: Some(access_type), access_mode })
    }
}

fn combined(modes: &[AccessMode], single_node_multi_writer: bool) -> Option<Mode> {
    let has = |mode| modes.contains(&mode);
    let single_node = |precise| if single_node_multi_writer { precise } else { Mode::SingleNodeWriter };
    if has(ReadWriteOncePod) {
        let is_alone = modes.iter().all(|mode| *mode == ReadWriteOncePod);
        return is_alone.then_some(single_node(Mode::SingleNodeSingleWriter));
    }
    if has(ReadWriteMany) {
        return Some(Mode::MultiNodeMultiWriter);
    }
    match (has(ReadOnlyMany), has(ReadWriteOnce)) {
        (true, false) => Some(Mode::MultiNodeReaderOnly),
        (false, true) => Some(single_node(Mode::SingleNodeMultiWriter)),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn access_modes_combine_with_and_without_single_node_multi_writer() {
        use Mode::*;
        let cases: [(&[AccessMode], _); 9] = [
            (&[ReadWriteOnce], Some([SingleNodeWriter, SingleNodeMultiWriter])),
            (&[ReadWriteOncePod, ReadWriteOncePod], Some([SingleNodeWriter, SingleNodeSingleWriter])),
            (&[ReadOnlyMany], Some([MultiNodeReaderOnly; 2])),
            (&[ReadWriteOnce, ReadOnlyMany, ReadWriteMany], Some([MultiNodeMultiWriter; 2])),
            (&[ReadWriteOncePod, ReadWriteMany], None),
            (&[ReadWriteOncePod, ReadWriteOnce], None),
            (&[ReadOnlyMany, ReadWriteOnce], None),
            (&[AccessMode::Unknown], None),
            (&[], None),
        ];
        for (modes, expected) in cases {
            assert_eq!(combined(modes, false).zip(combined(modes, true)).map(<[Mode; 2]>::from), expected, "{modes:?}");
        }
    }

    #[test]
    fn creating_keeps_modes_apart_that_publishing_cannot_combine() {
        let usage = Usage {
            access_modes: vec![ReadWriteOnce, ReadOnlyMany],
            volume_mode: VolumeMode::Block,
            ..Usage::default()
        };
        assert_eq!(
            usage.capability(false).unwrap_err().to_string(),
            "CSI has no access mode for [ReadWriteOnce, ReadOnlyMany]"
        );
        assert_eq!(
            format!("{:?}", usage.capabilities(false).unwrap()),
            r#"[{"access_mode":{"mode":"SINGLE_NODE_WRITER"},"block":{}}, {"access_mode":{"mode":"MULTI_NODE_READER_ONLY"},"block":{}}]"#
        );
    }
}
