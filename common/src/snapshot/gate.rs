//! The switch for volume group snapshots.

use crate::{
    cluster::api::When,
    process::flags::{Flags, Gate, Gates},
};

/// The feature gate for volume group snapshots.
pub const GROUPS: Gate =
    Gate::stable("CSIVolumeGroupSnapshot", "Serve VolumeGroupSnapshots, while their CRDs and rules are there.");

/// What the command line says about groups.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GroupSwitch {
    /// They are not served.
    Off,
    /// Nothing is said, so a cluster or a driver without groups is normal.
    OnByDefault,
    /// They are asked for by name.
    On,
}

impl GroupSwitch {
    /// Reads [`GROUPS`], and declares the flag that releases before 8.2 had for it.
    pub fn read(flags: &mut Flags, gates: &Gates) -> Self {
        const RETIRED: &str = "enable-volume-group-snapshots";
        let by_flag = flags.get(RETIRED, false, "Retired form of --feature-gates=CSIVolumeGroupSnapshot=true.");
        let by_flag = flags.was_given(RETIRED).then_some(by_flag);
        if let Some(value) = by_flag {
            flags.warn(format!("--{RETIRED} is retired; use --feature-gates=CSIVolumeGroupSnapshot={value}"));
        }
        match gates.given(GROUPS).or(by_flag) {
            None => Self::OnByDefault,
            Some(true) => Self::On,
            Some(false) => Self::Off,
        }
    }

    /// Whether groups are served where the cluster has them.
    pub fn is_on(self) -> bool {
        self != Self::Off
    }

    /// Which deployments use the rules for groups. None if groups are off.
    pub fn use_of_rules(self) -> Option<When> {
        match self {
            Self::Off => None,
            Self::OnByDefault => Some(When::OnRequest),
            Self::On => Some(When::Commonly),
        }
    }
}
