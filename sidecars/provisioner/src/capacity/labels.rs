//! The labels that mark a CSIStorageCapacity as this provisioner's. They are upstream's, so either adopts the other's.

use outrigger_common::{cluster::StringMap, text};

const DRIVER_LABEL: &str = "csi.storage.k8s.io/drivername";
const MANAGER_LABEL: &str = "csi.storage.k8s.io/managed-by";
const MANAGER: &str = "external-provisioner";
const MAX_LABEL_LENGTH: usize = 63;
/// Eight hex digits between two dashes.
const HASH_LENGTH: usize = 10;

/// `node` is given with `--node-deployment`.
pub fn labels(driver: &str, node: Option<&str>) -> StringMap {
    let manager = node.map_or_else(|| MANAGER.into(), manager_on);
    [(DRIVER_LABEL.into(), driver.into()), (MANAGER_LABEL.into(), manager)].into()
}

/// A node's name can be longer than a label's value may be. As much of it is kept as fits.
fn manager_on(node: &str) -> String {
    let whole = format!("{MANAGER}-{node}");
    if whole.len() <= MAX_LABEL_LENGTH {
        return whole;
    }
    let room = MAX_LABEL_LENGTH.saturating_sub(node.len() + HASH_LENGTH);
    if room > 0 {
        format!("{}-{:08x}-{node}", text::prefix(MANAGER, room), fnv1a(MANAGER))
    } else {
        format!("{MANAGER}-{:08x}", fnv1a(&whole))
    }
}

fn fnv1a(text: &str) -> u32 {
    text.bytes().fold(0x811c_9dc5, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manager_label_fits_for_any_node_name() {
        let manager = |length| manager_on(&"n".repeat(length));
        assert_eq!(manager(42), format!("external-provisioner-{}", "n".repeat(42)));
        let [shortest, longest] = [43, 52].map(manager);
        assert!(shortest.starts_with("external-p-") && longest.starts_with("e-") && longest.ends_with(&"n".repeat(52)));
        assert_eq!([shortest.len(), longest.len(), manager(53).len()], [63, 63, 29]);
        assert_ne!(manager(53), manager(54));
    }
}
