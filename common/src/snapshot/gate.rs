//! The switch for volume group snapshots.

use crate::process::flags::{Flags, Gate, Gates};

/// The feature gate for volume group snapshots.
pub const GROUPS: Gate = Gate::beta("CSIVolumeGroupSnapshot", "Serve VolumeGroupSnapshots.").off_by_default();

/// Declares the flag that releases before 8.2 had for [`GROUPS`], and tells whether groups are to be served.
pub fn groups_are_on(flags: &mut Flags, gates: &Gates) -> bool {
    const RETIRED: &str = "enable-volume-group-snapshots";
    let by_flag = flags.get(RETIRED, false, "Retired form of --feature-gates=CSIVolumeGroupSnapshot=true.");
    if !flags.was_given(RETIRED) {
        return gates.is_on(GROUPS);
    }
    flags.warn(format!("--{RETIRED} is retired; use --feature-gates=CSIVolumeGroupSnapshot={by_flag}"));
    gates.given(GROUPS).unwrap_or(by_flag)
}
