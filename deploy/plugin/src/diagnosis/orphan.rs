//! When it is safe to offer the command that deletes an orphan PV's volume.

use outrigger_common::storage::Phase;
use serde_json::json;

use crate::{
    cluster::{Claim, Lookup, View, Volume},
    name::{Name, Resource},
};

/// The command that has the provisioner delete the orphan's volume, or a sentence that says why there is none.
pub fn delete_command(view: &mut View, name: &Name) -> Result<String, String> {
    let has_all_volumes = view.has_listed(Resource::Volume, "")
        && !view.cluster.failed_objects().any(|read| read.resource() == Resource::Volume);
    if !has_all_volumes {
        return Err("Not all PVs can be read, and another may name the same volume.".into());
    }
    let volumes = view.cluster.all::<Volume>();
    let Some((volume, uids)) = volumes.get(&name.key).and_then(|it| Some((it, it.orphan.as_deref()?))) else {
        return Err("It is no longer an orphan.".into());
    };
    let Some(claim) = volume.claim.as_ref().filter(|_| volume.phase == Phase::Released) else {
        return Err("It is not released, so a claim may be about to use it.".into());
    };
    // Upstream's provisioner deletes a volume even while another PV names it.
    let is_same_volume = |other: &Volume| {
        other.driver == volume.driver && other.identity.zip(volume.identity).is_some_and(|(a, b)| a.may_equal(b))
    };
    if let Some((other, _)) = volumes.iter().find(|(key, other)| is_same_volume(other) && **key != name.key) {
        return Err(format!("The PV {other} names the same volume."));
    }
    let is_namesake = |other: &Volume| other.driver == volume.driver && other.claim.as_ref() == Some(claim);
    if let Some((other, _)) = volumes.iter().find(|(key, other)| is_namesake(other) && **key != name.key) {
        return Err(format!("The PV {other} is for a claim {claim} too, and some drivers give both the same folder."));
    }
    match view.get::<Claim>(claim) {
        Lookup::Absent => {}
        Lookup::Found(_) => {
            return Err(format!("A claim {claim} exists, and some drivers give claims of one name the same folder."));
        }
        Lookup::Unknown => return Err(format!("The claim {claim} cannot be read, and may use the same folder.")),
    }
    // The tests make a stale command fail once the PV has been replaced, or has been given to a claim.
    let patch = json!([
        {"op": "test", "path": "/metadata/uid", "value": uids.volume},
        {"op": "test", "path": "/spec/claimRef/uid", "value": uids.claim},
        {"op": "replace", "path": "/spec/persistentVolumeReclaimPolicy", "value": "Delete"},
    ]);
    Ok(name.kubectl("patch", &["--type", "json", "-p", &patch.to_string()]))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::diagnosis::tests::fixtures::{NOW, World};

    const PV: &str = "PersistentVolume";

    #[test]
    fn no_command_deletes_a_volume_that_may_be_in_use() {
        let marked = json!({
            "metadata": {"labels": {"journal.outrigger/orphan": "true"}},
            "spec": {"persistentVolumeReclaimPolicy": "Retain", "claimRef": {"uid": "uid-former"}},
            "status": {"phase": "Released"},
        });
        let with_claim = || World::running().with(PV, "pv", marked.clone());
        let orphan = || with_claim().without("PersistentVolumeClaim");
        let beside = |driver: &str| {
            orphan().with(PV, "other", json!({"spec": {"csi": {"driver": driver, "volumeHandle": "vol-1"}}}))
        };
        let in_phase = |phase: &str| orphan().with(PV, "pv", json!({"status": {"phase": phase}}));
        for (cluster, is_offered, part) in [
            (orphan().cluster(), true, r#""path":"/metadata/uid","value":"uid-pv""#),
            (orphan().cluster(), true, r#""path":"/spec/claimRef/uid","value":"uid-former""#),
            (beside("files.test").cluster(), true, "kubectl patch pv/pv --type json"),
            (beside("disk.test").cluster(), false, "The PV other names the same volume"),
            (with_claim().cluster(), false, "A claim ns/data exists"),
            (in_phase("Available").cluster(), false, "not released"),
            (in_phase("Bound").cluster(), false, "no longer an orphan"),
            (orphan().cluster_but(Some(Resource::Volume)), false, "Not all PVs"),
            (orphan().cluster_but(Some(Resource::Claim)), false, "cannot be read"),
        ] {
            let outcome = delete_command(&mut View::new(&cluster, NOW), &Resource::Volume.named(&"pv".into()));
            let (Ok(text) | Err(text)) = &outcome;
            assert!(outcome.is_ok() == is_offered && text.contains(part), "{part}: {text}");
        }
    }
}
