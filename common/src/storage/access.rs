//! From access modes and mount settings to CSI's `VolumeCapability`.

use outrigger_proto::csi::{
    VolumeCapability,
    volume_capability::{self, AccessType, BlockVolume, MountVolume, access_mode::Mode},
};
use serde::{Deserialize, Serialize};

use self::AccessMode::{ReadOnlyMany, ReadWriteMany, ReadWriteOnce, ReadWriteOncePod, Unknown};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum AccessMode {
    ReadWriteOnce,
    ReadOnlyMany,
    ReadWriteMany,
    ReadWriteOncePod,
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum VolumeMode {
    #[default]
    Filesystem,
    Block,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("CSI has no access mode for {0:?}")]
pub struct AccessError(Vec<AccessMode>);

/// How a volume is to be used.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Usage {
    pub access_modes: Vec<AccessMode>,
    pub volume_mode: VolumeMode,
    pub fs_type: String,
    pub mount_options: Vec<String>,
}

impl Usage {
    /// One capability for all the modes together, as publishing and expanding take it.
    /// `counts_writers` is the driver's `SINGLE_NODE_MULTI_WRITER`.
    pub fn capability(&self, counts_writers: bool) -> Result<VolumeCapability, AccessError> {
        self.capability_for(&self.access_modes, counts_writers)
    }

    /// One capability for each mode, as creating takes them.
    pub fn capabilities(&self, counts_writers: bool) -> Result<Vec<VolumeCapability>, AccessError> {
        self.access_modes.chunks(1).map(|mode| self.capability_for(mode, counts_writers)).collect()
    }

    fn capability_for(&self, modes: &[AccessMode], counts_writers: bool) -> Result<VolumeCapability, AccessError> {
        let mode = combined(modes, counts_writers).ok_or_else(|| AccessError(modes.into()))?;
        let access_type = match self.volume_mode {
            VolumeMode::Block => AccessType::Block(BlockVolume {}),
            VolumeMode::Filesystem => AccessType::Mount(MountVolume {
                fs_type: self.fs_type.clone(),
                mount_flags: self.mount_options.clone(),
                volume_mount_group: String::new(),
            }),
        };
        let access_mode = Some(volume_capability::AccessMode { mode: mode.into() });
        Ok(VolumeCapability { access_type: Some(access_type), access_mode })
    }
}

fn combined(modes: &[AccessMode], counts_writers: bool) -> Option<Mode> {
    let single_node = |counted| Some(if counts_writers { counted } else { Mode::SingleNodeWriter });
    match [ReadWriteOncePod, ReadWriteMany, ReadOnlyMany, ReadWriteOnce, Unknown].map(|mode| modes.contains(&mode)) {
        [true, false, false, false, false] => single_node(Mode::SingleNodeSingleWriter),
        [false, true, ..] => Some(Mode::MultiNodeMultiWriter),
        [false, false, true, false, _] => Some(Mode::MultiNodeReaderOnly),
        [false, false, false, true, _] => single_node(Mode::SingleNodeMultiWriter),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn modes_combine_by_what_the_driver_can_count() {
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
