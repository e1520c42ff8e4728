//! Checks an entry that this process did not write. Others may be able to write Leases, so it is input, not authority.

use outrigger_common::{
    cluster::StringMap,
    migration::Plugin,
    storage::{PersistentVolumeClaim, ReclaimPolicy, StorageClass},
};

use crate::{
    intent::{
        Intent, Naming, PvOverrides,
        class::ResolvedClass,
        secrets::{self, Names},
        source::Named,
    },
    records::class_name,
};

#[derive(Debug, PartialEq)]
pub struct ValidEntry {
    pub overrides: PvOverrides,
    /// A live class yields this provisioner Secret with these parameters, so the entry needs no proof.
    pub is_confirmed_by_class: bool,
}

#[derive(PartialEq)]
enum NameMatch {
    Certain,
    /// The name is too short to tie it to the claim, and the flags no longer yield it.
    Doubtful,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Objection {
    #[error("{0}")]
    Overruled(&'static str),
    #[error(
        "only a live StorageClass can confirm the parameters and Secrets in the journal, and {0:?} is missing or unusable"
    )]
    NeedsClass(String),
}

/// `claim` is the entry's claim, if it still waits.
pub fn validate_entry(
    intent: &Intent,
    claim: Option<&PersistentVolumeClaim>,
    class: Option<&StorageClass>,
    naming: &Naming,
    plugin: Option<&dyn Plugin>,
) -> Result<ValidEntry, Objection> {
    let name_match = check_name(intent, naming)?;
    if claim.is_some_and(|claim| !could_produce(claim, intent)) {
        return Err(Objection::Overruled("its claim asks for something else"));
    }
    let (key, no_annotations) = (intent.claim.key(), StringMap::new());
    let names = Names {
        volume: &intent.name,
        claim: &key,
        annotations: claim.map_or(&no_annotations, |claim| &claim.metadata.annotations),
    };
    let resolved = class.and_then(|class| ResolvedClass::of(class, plugin).ok());
    let same_request = resolved.as_ref().is_some_and(|resolved| {
        resolved.in_tree == intent.in_tree
            && resolved.parameters().is_ok_and(|parameters| parameters == intent.parameters)
    });
    // Parameters and policy cannot change, and a class that is older than the claim has not been replaced.
    let is_original = |class: &StorageClass| {
        let is_older =
            |claim: &PersistentVolumeClaim| class.metadata.creation_timestamp < claim.metadata.creation_timestamp;
        class.metadata.uid == intent.class_uid || claim.is_some_and(is_older)
    };
    if class.is_some_and(|class| is_original(class) && !(same_request && class.reclaim_policy == intent.policy)) {
        return Err(Objection::Overruled("its StorageClass yields something else"));
    }
    let yields_secret = |resolved: &ResolvedClass| {
        secrets::for_provisioner(&resolved.class.parameters, &names).is_ok_and(|it| it == intent.secrets.provisioner)
    };
    let is_confirmed_by_class = same_request && resolved.as_ref().is_some_and(yields_secret);

    // Parameters and mount options can name another's data, so on the entry's word alone no claim gets the volume.
    let has_unchecked_parameters = !same_request && !intent.parameters.is_empty();
    if claim.is_some() && (has_unchecked_parameters || (class.is_none() && !intent.usage.mount_options.is_empty())) {
        return Err(Objection::NeedsClass(intent.class.clone()));
    }

    let mut overrides = PvOverrides { secrets: intent.secrets.provisioner_only(), ..intent.overrides() };
    match resolved.as_ref().map(|resolved| resolved.secrets(&names)) {
        Some(Ok(live)) => overrides.secrets = secrets::Secrets { provisioner: overrides.secrets.provisioner, ..live },
        _ if claim.is_some() && overrides.secrets != intent.secrets => {
            return Err(Objection::NeedsClass(intent.class.clone()));
        }
        _ => {}
    }
    if let Some(class) = class {
        overrides.mount_options.clone_from(&class.mount_options);
    }
    if claim.is_none() && (name_match == NameMatch::Doubtful || has_unchecked_parameters) {
        overrides.policy = ReclaimPolicy::Retain;
    }
    Ok(ValidEntry { overrides, is_confirmed_by_class })
}

/// The name must derive from the claim's UID, though perhaps by other flags than today's.
fn check_name(intent: &Intent, naming: &Naming) -> Result<NameMatch, Objection> {
    let uid = &intent.claim.uid;
    let is_uuid =
        uid.split('-').map(str::len).eq([8, 4, 4, 4, 12]) && uid.chars().all(|c| c == '-' || c.is_ascii_hexdigit());
    let (digits, suffix) = (uid.replace('-', ""), intent.name.rsplit('-').next().unwrap_or_default());
    if !is_uuid {
        return Err(Objection::Overruled("its claim's UID is not a UUID"));
    }
    if naming.name(uid).is_ok_and(|name| name == intent.name) || intent.name.ends_with(uid) || suffix == digits {
        return Ok(NameMatch::Certain);
    }
    if suffix.len() >= 8 && digits.starts_with(suffix) {
        return Ok(NameMatch::Doubtful);
    }
    Err(Objection::Overruled("its name does not derive from its claim's UID"))
}

fn could_produce(claim: &PersistentVolumeClaim, intent: &Intent) -> bool {
    let spec = &claim.spec;
    let source = Named::by(claim).map(|named| (named.kind(), named.key().to_string()));
    class_name(claim) == intent.class
        && spec.resources.requests.storage.as_ref().is_some_and(|size| size.bytes() == Ok(intent.bytes))
        && (&spec.access_modes, spec.volume_mode) == (&intent.usage.access_modes, intent.usage.volume_mode)
        && (intent.attributes_class.is_none() || intent.attributes_class == spec.volume_attributes_class_name)
        && (intent.attributes_class.is_some() || intent.mutable_parameters.is_empty())
        && source == intent.source.as_ref().map(|source| (Some(source.kind), source.object.clone()))
}

#[cfg(test)]
mod tests {
    use outrigger_common::{cluster::secrets::SecretRef, storage::Bytes};
    use serde_json::{from_value, json};

    use super::*;

    const UID: &str = "01234567-89ab-cdef-0123-456789abcdef";

    struct Case {
        intent: Intent,
        claim: Option<PersistentVolumeClaim>,
        class: Option<StorageClass>,
    }

    fn secret(namespace: &str) -> SecretRef {
        SecretRef { name: "s".into(), namespace: namespace.into() }
    }

    fn verdict(change: fn(&mut Case)) -> Result<ValidEntry, Objection> {
        let secret_keys = json!({"csi.storage.k8s.io/provisioner-secret-name": "s", "csi.storage.k8s.io/provisioner-secret-namespace": "own"});
        let class = json!({"metadata": {"uid": "c1", "creationTimestamp": "2026-01-02T00:00:00Z"}, "reclaimPolicy": "Delete", "parameters": secret_keys});
        let spec = json!({"storageClassName": "c", "resources": {"requests": {"storage": "1"}}});
        let claim = json!({"metadata": {"creationTimestamp": "2026-01-01T00:00:00Z"}, "spec": spec});
        let intent = json!({
            "name": format!("pvc-{UID}"), "claim": {"uid": UID}, "class": "c", "classUid": "c1", "policy": "Delete", "bytes": 1,
            "secrets": {"provisioner": secret("own")},
        });
        let mut case = Case {
            intent: from_value(intent).unwrap(),
            claim: from_value(claim).unwrap(),
            class: from_value(class).unwrap(),
        };
        change(&mut case);
        validate_entry(
            &case.intent,
            case.claim.as_ref(),
            case.class.as_ref(),
            &Naming { prefix: "pvc".into(), length: -1 },
            None,
        )
    }

    #[test]
    fn what_the_live_objects_could_not_have_produced_is_overruled() {
        let forgeries: [fn(&mut Case); 7] = [
            |case| case.intent.name = "their-database".into(),
            |case| case.intent.name = "volume-0".into(),
            |case| (case.intent.name, case.intent.claim.uid) = ("pvc-theirs".into(), "theirs".into()),
            |case| case.intent.bytes = Bytes(2),
            |case| case.intent.source = from_value(json!({"kind": "Clone", "object": "a/b", "id": "theirs"})).unwrap(),
            |case| (case.claim, case.intent.parameters) = (None, [("server".into(), "mine".into())].into()),
            |case| {
                (case.intent.class_uid, case.intent.policy) = ("replaced".into(), ReclaimPolicy::Retain);
                case.claim.as_mut().unwrap().metadata.creation_timestamp = "2026-01-03T00:00:00Z".parse().ok();
            },
        ];
        for (row, forgery) in forgeries.into_iter().enumerate() {
            assert!(matches!(verdict(forgery), Err(Objection::Overruled(_))), "row {row}");
        }
    }

    #[test]
    fn only_a_live_class_vouches_for_a_secret() {
        let vouched = |change| verdict(change).unwrap().is_confirmed_by_class;
        assert!(vouched(|_| {}) && vouched(|case| case.claim = None));
        assert!(!vouched(|case| case.intent.secrets.provisioner = Some(secret("theirs"))));
        assert!(!vouched(|case| case.class = None));
        assert!(!vouched(|case| (case.claim, case.intent.class_uid, case.intent.parameters) =
            (None, "replaced".into(), [("a".into(), "b".into())].into())));
    }

    #[test]
    fn the_volume_gets_no_other_secret_on_the_entrys_word() {
        assert_eq!(
            verdict(|case| case.intent.secrets.node_stage = Some(secret("theirs")))
                .unwrap()
                .overrides
                .secrets
                .node_stage,
            None
        );
        let without_class =
            verdict(|case| (case.class, case.intent.secrets.node_stage) = (None, Some(secret("theirs"))));
        assert_eq!(without_class, Err(Objection::NeedsClass("c".into())));
    }

    #[test]
    fn parameters_that_no_class_confirms_reach_no_claim_and_are_never_deletable() {
        fn forge(case: &mut Case) {
            (case.class, case.intent.parameters) = (None, [("folder".into(), "theirs".into())].into());
        }
        assert_eq!(verdict(forge), Err(Objection::NeedsClass("c".into())));
        let without_claim = verdict(|case| {
            forge(case);
            case.claim = None;
        });
        assert_eq!(without_claim.unwrap().overrides.policy, ReclaimPolicy::Retain);
    }

    #[test]
    fn a_volume_with_a_shortened_name_from_earlier_flags_is_never_deletable() {
        let policy = |change| verdict(change).unwrap().overrides.policy;
        assert_eq!(policy(|case| (case.claim, case.intent.name) = (None, format!("old-{UID}"))), ReclaimPolicy::Delete);
        assert_eq!(
            policy(|case| (case.claim, case.intent.name) = (None, "old-01234567".into())),
            ReclaimPolicy::Retain
        );
    }
}
