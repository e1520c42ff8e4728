use k8s_openapi::api::core::v1 as core;
use proptest::prelude::*;
use serde_json::{Value, from_value, json};

use super::{error::Result, *};
use crate::storage::{PersistentVolume, PersistentVolumeSpec, StorageClass};

const ZONE: &str = "topology.kubernetes.io/zone";
const REGION: &str = "topology.kubernetes.io/region";
const BETA_ZONE: &str = "failure-domain.beta.kubernetes.io/zone";
const BETA_REGION: &str = "failure-domain.beta.kubernetes.io/region";
const EBS_ZONE: &str = "topology.ebs.csi.aws.com/zone";
const GCE_ZONE: &str = "topology.gke.io/zone";
const CINDER_ZONE: &str = "topology.cinder.csi.openstack.org/zone";
const AZURE_ZONE: &str = "topology.disk.csi.azure.com/zone";
const VSPHERE_ZONE: &str = "topology.csi.vmware.com/zone";
const VSPHERE_REGION: &str = "topology.csi.vmware.com/region";
const FS_TYPE: &str = "csi.storage.k8s.io/fstype";
const AZURE_DISK: &str = "/subscriptions/s/resourceGroups/g/providers/Microsoft.Compute/disks/d";
const GCE_DISK: &str = "projects/p/zones/z/disks/d";

/// Terms of keys, each with its values separated by spaces.
type Terms<'a> = &'a [&'a [(&'a str, &'a str)]];

fn plugin(name: &str) -> &'static dyn Plugin {
    for_in_tree_name(&format!("kubernetes.io/{name}")).unwrap()
}

fn affinity(terms: Terms) -> Value {
    let rule = |(key, values): &(&str, &str)| json!({"key": key, "operator": "In", "values": values.split(' ').collect::<Vec<_>>()});
    let terms: Vec<_> =
        terms.iter().map(|term| json!({"matchExpressions": term.iter().map(rule).collect::<Vec<_>>()})).collect();
    if terms.is_empty() { Value::Null } else { json!({"required": {"nodeSelectorTerms": terms}}) }
}

fn volume(source: Value, labels: &Value, terms: Terms) -> PersistentVolume {
    let mut object = json!({"metadata": {"name": "pv", "labels": labels}});
    object["spec"] = source;
    object["spec"]["nodeAffinity"] = affinity(terms);
    from_value(object).unwrap()
}

fn to_csi(mut volume: PersistentVolume) -> Result<PersistentVolume> {
    assert!(volume_to_csi(&mut volume)? && for_volume(&volume.spec).is_none());
    Ok(volume)
}

fn to_in_tree(name: &str, csi: Value, terms: Terms) -> Result<PersistentVolume> {
    let mut volume = volume(Value::Object([("csi".into(), csi)].into_iter().collect()), &json!({}), terms);
    volume_to_in_tree(plugin(name), &mut volume).map(|()| volume)
}

/// The `spec` that the API server would be sent.
fn spec(volume: &PersistentVolume) -> Value {
    json!(core::PersistentVolumeSpec::from(volume.spec.clone()))
}

/// The CSI source, less its driver.
fn source(volume: &PersistentVolume) -> Value {
    let mut csi = spec(volume)["csi"].take();
    csi.as_object_mut().unwrap().remove("driver");
    csi
}

/// The parameters, and the allowed topologies as `key=a,b`.
fn class(name: &str, parameters: &Value, allowed: &[(&str, &str)]) -> Result<(Value, Vec<String>)> {
    let terms = allowed.iter().map(|(key, value)| json!({"matchLabelExpressions": [{"key": key, "values": [value]}]}));
    let mut class: StorageClass =
        from_value(json!({"parameters": parameters, "allowedTopologies": terms.collect::<Vec<_>>()})).unwrap();
    plugin(name).class_to_csi(&mut class)?;
    let labels = class.allowed_topologies.iter().flat_map(|term| &term.match_label_expressions);
    Ok((json!(class.parameters), labels.map(|label| format!("{}={}", label.key, label.values.join(","))).collect()))
}

#[test]
fn each_plugin_treats_class_parameters_its_own_way() {
    let given = json!({"FsType": "xfs", "Zones": "a, 7,8", "Other": "x"});
    let zones = |key, values| vec![format!("{key}={values}")];
    let rows = [
        ("aws-ebs", json!({FS_TYPE: "xfs", "Other": "x"}), zones(EBS_ZONE, "a, 7,8")),
        ("gce-pd", json!({FS_TYPE: "xfs", "Other": "x"}), zones(GCE_ZONE, "a, 7,8")),
        ("cinder", json!({FS_TYPE: "xfs", "Zones": "a, 7,8", "Other": "x"}), vec![]),
        ("azure-disk", json!({"FsType": "xfs", "Other": "x"}), zones(AZURE_ZONE, "a, 7,")),
        ("azure-file", given.clone(), vec![]),
        ("vsphere-volume", json!({FS_TYPE: "xfs", "csimigration": "true"}), vec![]),
        ("portworx-volume", given.clone(), vec![]),
    ];
    for (name, parameters, allowed) in rows {
        assert_eq!(class(name, &given, &[]), Ok((parameters, allowed)), "{name}");
    }
    let ebs = class("aws-ebs", &json!({"IOPSperGB": "3", "zone": "a,b"}), &[]);
    assert_eq!(ebs, Ok((json!({"IOPSperGB": "3", "allowautoiopspergbincrease": "true"}), zones(EBS_ZONE, "a,b"))));
    let vsphere =
        class("vsphere-volume", &json!({"StoragePolicyName": "p", "DiskFormat": "thin", FS_TYPE: "xfs"}), &[])
            .unwrap()
            .0;
    assert_eq!(vsphere, json!({"storagepolicyname": "p", "diskformat-migrationparam": "thin", "csimigration": "true"}));
    let portworx = class("portworx-volume", &json!({"openstorage.io/auth-secret-name": "s"}), &[]).unwrap().0;
    assert_eq!(
        (portworx.as_object().unwrap().len(), &portworx["csi.storage.k8s.io/node-expand-secret-name"]),
        (6, &json!("s"))
    );
}

#[test]
fn allowed_zones_take_the_drivers_key_and_exclude_a_zone_parameter() {
    let keys = [
        ("aws-ebs", EBS_ZONE),
        ("gce-pd", GCE_ZONE),
        ("cinder", CINDER_ZONE),
        ("azure-disk", AZURE_ZONE),
        ("vsphere-volume", VSPHERE_ZONE),
    ];
    for (name, key) in keys {
        let allowed = class(name, &json!({}), &[(BETA_ZONE, "a"), (BETA_REGION, "r"), (ZONE, "b")]).unwrap().1;
        assert_eq!(allowed, [format!("{key}=a"), format!("{BETA_REGION}=r"), format!("{key}=b")]);
    }
    for name in ["aws-ebs", "gce-pd", "azure-disk"] {
        assert_eq!(class(name, &json!({"zone": "a"}), &[(ZONE, "b")]).unwrap_err().field, "parameters.zone");
    }
}

#[test]
fn each_in_tree_source_has_its_csi_form() {
    let stage = |name, namespace| json!({"name": name, "namespace": namespace});
    let rows = [
        (
            json!({"awsElasticBlockStore": {"volumeID": "aws://z/vol-1/", "fsType": "xfs", "readOnly": true}}),
            json!({"volumeHandle": "vol-1", "fsType": "xfs", "readOnly": true, "volumeAttributes": {"partition": "0"}}),
        ),
        (
            json!({"awsElasticBlockStore": {"volumeID": "any", "partition": 2}}),
            json!({"volumeHandle": "any", "volumeAttributes": {"partition": "2"}}),
        ),
        (
            json!({"gcePersistentDisk": {"pdName": "d"}}),
            json!({"volumeHandle": "projects/UNSPECIFIED/zones/UNSPECIFIED/disks/d", "volumeAttributes": {"partition": ""}}),
        ),
        (
            json!({"cinder": {"volumeID": "c", "readOnly": true, "secretRef": {"name": "s"}}}),
            json!({"volumeHandle": "c", "readOnly": true}),
        ),
        (
            json!({"azureDisk": {"diskURI": "u", "kind": "MANAGED", "cachingMode": "None", "fsType": "xfs"}}),
            json!({"volumeHandle": "u", "fsType": "xfs", "volumeAttributes": {"kind": "Managed", "cachingmode": "None", "fstype": "xfs"}}),
        ),
        (
            json!({"azureFile": {"shareName": "sh", "secretName": "azure-storage-account-acc-secret", "secretNamespace": "ns"}}),
            json!({"volumeHandle": "#acc#sh#pv#ns", "volumeAttributes": {"sharename": "sh"}, "nodeStageSecretRef": stage("azure-storage-account-acc-secret", "ns")}),
        ),
        (
            json!({"azureFile": {"shareName": "sh", "secretName": "plain"}, "claimRef": {"namespace": "own"}}),
            json!({"volumeHandle": "#plain#sh#pv#own", "volumeAttributes": {"sharename": "sh"}, "nodeStageSecretRef": stage("plain", "own")}),
        ),
        (
            json!({"vsphereVolume": {"volumePath": "[ds] a", "storagePolicyName": "p"}}),
            json!({"volumeHandle": "[ds] a", "volumeAttributes": {"storagepolicyname": "p"}}),
        ),
        (
            json!({"portworxVolume": {"volumeID": "9", "fsType": "xfs", "readOnly": true}}),
            json!({"volumeHandle": "9", "fsType": "xfs"}),
        ),
    ];
    for (in_tree, expected) in rows {
        assert_eq!(source(&to_csi(volume(in_tree, &json!({}), &[])).unwrap()), expected);
    }
    let mut portworx = volume(json!({"portworxVolume": {"volumeID": "9"}}), &json!({}), &[]);
    portworx.metadata.annotations =
        ["name", "namespace"].map(|half| (format!("openstorage.io/auth-secret-{half}"), "x".into())).into();
    assert_eq!(
        source(&to_csi(portworx).unwrap()).as_object().unwrap().values().filter(|it| **it == stage("x", "x")).count(),
        5
    );
}

#[test]
fn what_cannot_be_translated_names_its_field() {
    let to_csi = |source, labels| to_csi(volume(source, &labels, &[])).unwrap_err().field;
    assert_eq!(
        to_csi(json!({"awsElasticBlockStore": {"volumeID": "aws://z/a/vol-1"}}), json!({})),
        "awsElasticBlockStore.volumeID"
    );
    assert_eq!(to_csi(json!({"azureDisk": {"kind": "Shared"}}), json!({})), "azureDisk.kind");
    assert_eq!(to_csi(json!({"azureFile": {}}), json!({})), "azureFile.secretNamespace");
    assert_eq!(to_csi(json!({"gcePersistentDisk": {}}), json!({ZONE: "a-b-c__d-e-f"})), "zone");

    let handle = |handle: &str| json!({"volumeHandle": handle});
    let rows: [(_, _, Terms, _); 8] = [
        ("aws-ebs", json!({"volumeAttributes": {"partition": ""}}), &[], "volumeAttributes.partition"),
        ("aws-ebs", handle("v"), &[&[(EBS_ZONE, "eu-1")]], "zone"),
        ("aws-ebs", handle("v"), &[&[("rack", "1")]], "zone"),
        ("gce-pd", handle(GCE_DISK), &[&[(GCE_ZONE, "a-b-c d-e-f")]], "zone"),
        ("gce-pd", handle("a/b/c/d/e"), &[], "volumeHandle"),
        ("azure-disk", handle(&AZURE_DISK.to_lowercase()), &[], "volumeHandle"),
        ("azure-disk", handle("https://host/vhds/"), &[], "volumeHandle"),
        ("azure-file", handle("a#b"), &[], "volumeHandle"),
    ];
    for (name, csi, terms, field) in rows {
        assert_eq!(to_in_tree(name, csi, terms).unwrap_err().field, field, "{name}");
    }
}

#[test]
fn gce_takes_its_place_from_the_beta_label_first_and_has_one_access_mode() {
    let disk = |modes: &[&str]| json!({"gcePersistentDisk": {"pdName": "d"}, "accessModes": modes});
    for (labels, place) in [
        (json!({ZONE: "a-b-new", BETA_ZONE: "a-b-old"}), "zones/a-b-old"),
        (json!({ZONE: "a-b-new", BETA_ZONE: ""}), "zones/a-b-new"),
        (json!({ZONE: "a-b-x__a-b-y"}), "regions/a-b"),
    ] {
        assert_eq!(
            source(&to_csi(volume(disk(&[]), &labels, &[])).unwrap())["volumeHandle"],
            format!("projects/UNSPECIFIED/{place}/disks/d")
        );
    }
    let modes = |given| json!(to_csi(volume(disk(given), &json!({}), &[])).unwrap().spec.access_modes);
    let collapsed =
        [modes(&[]), modes(&["ReadOnlyMany"]), modes(&["ReadOnlyMany", "ReadWriteMany"]), modes(&["ReadWriteOncePod"])];
    assert_eq!(collapsed, [json!([]), json!(["ReadOnlyMany"]), json!(["ReadWriteOnce"]), json!(["ReadWriteOnce"])]);
}

#[test]
fn a_gce_handle_is_repaired_from_the_node() {
    let repair = |handle| plugin("gce-pd").repair_handle(handle, "projects/own/zones/a-b-c/instances/n").ok();
    for (handle, expected) in [
        ("projects/UNSPECIFIED/zones/UNSPECIFIED/disks/d/extra", Some("projects/own/zones/a-b-c/disks/d")),
        ("projects/UNSPECIFIED/regions/UNSPECIFIED/disks/d", Some("projects/own/regions/a-b/disks/d")),
        ("projects/UNSPECIFIED/zones/z/disks/d", Some("projects/own/zones/z/disks/d")),
        ("projects/p/zones/UNSPECIFIED/disks/d", Some("projects/p/zones/UNSPECIFIED/disks/d")),
        ("projects/UNSPECIFIED/global/x/disks/d", None),
        ("d", None),
    ] {
        assert_eq!(repair(handle).as_deref(), expected);
    }
    assert_eq!(
        plugin("gce-pd").repair_handle("projects/UNSPECIFIED/zones/z/disks/d", "n").unwrap_err().field,
        "node ID"
    );
    assert_eq!(plugin("cinder").repair_handle("d", "n").unwrap(), "d");
}

#[test]
fn zones_move_to_the_drivers_key_from_the_affinity_or_else_the_label() {
    let rows: [(_, _, Terms, Terms); 7] = [
        (
            "cinder",
            json!({BETA_ZONE: "x"}),
            &[&[(ZONE, "a"), (BETA_REGION, "r")]],
            &[&[(CINDER_ZONE, "a"), (BETA_REGION, "r")]],
        ),
        (
            "cinder",
            json!({ZONE: "x"}),
            &[&[(BETA_ZONE, "a"), (BETA_REGION, "r")]],
            &[&[(CINDER_ZONE, "a"), (REGION, "r")]],
        ),
        ("cinder", json!({ZONE: "b__ a____b", BETA_ZONE: "x"}), &[], &[&[(CINDER_ZONE, "a b")]]),
        (
            "awsElasticBlockStore",
            json!({BETA_ZONE: "a"}),
            &[&[("k", "1")], &[("k", "2")]],
            &[&[("k", "1"), (EBS_ZONE, "a")], &[("k", "2"), (EBS_ZONE, "a")]],
        ),
        ("cinder", json!({}), &[], &[]),
        ("azureDisk", json!({ZONE: "x"}), &[&[(BETA_ZONE, "a")]], &[&[(BETA_ZONE, "a")]]),
        (
            "vsphereVolume",
            json!({REGION: " r__s "}),
            &[&[(ZONE, "a")]],
            &[&[(VSPHERE_ZONE, "a"), (VSPHERE_REGION, "r__s")]],
        ),
    ];
    for (field, labels, before, after) in rows {
        let translated = to_csi(volume(json!({field: {}}), &labels, before)).unwrap();
        assert_eq!(
            (spec(&translated)["nodeAffinity"].take(), json!(translated.metadata.labels)),
            (affinity(after), labels)
        );
    }
}

#[test]
fn a_new_volume_gets_zone_and_region_keys_and_labels() {
    let rows: [(_, Terms, Terms, _); 7] = [
        (
            "aws-ebs",
            &[&[(EBS_ZONE, "us-gov-west-1b")], &[(EBS_ZONE, "us-gov-west-1a")]],
            &[
                &[(ZONE, "us-gov-west-1b"), (REGION, "us-gov-west-1")],
                &[(ZONE, "us-gov-west-1a"), (REGION, "us-gov-west-1")],
            ],
            json!({ZONE: "us-gov-west-1a__us-gov-west-1b", REGION: "us-gov-west-1"}),
        ),
        (
            "aws-ebs",
            &[&[(EBS_ZONE, "us-west-2-lax-1a")], &[(EBS_ZONE, "x"), (REGION, "y")]],
            &[&[(ZONE, "us-west-2-lax-1a"), (REGION, "us-west-2")], &[(ZONE, "x"), (REGION, "y")]],
            json!({ZONE: "us-west-2-lax-1a__x"}),
        ),
        (
            "gce-pd",
            &[&[(BETA_ZONE, "a-b-c")]],
            &[&[(BETA_ZONE, "a-b-c"), (BETA_REGION, "a-b")]],
            json!({BETA_ZONE: "a-b-c", BETA_REGION: "a-b"}),
        ),
        ("gce-pd", &[], &[], json!({})),
        ("cinder", &[&[(CINDER_ZONE, "a")]], &[&[(ZONE, "a")]], json!({ZONE: "a"})),
        (
            "vsphere-volume",
            &[&[(VSPHERE_ZONE, "b a"), (VSPHERE_REGION, "r")]],
            &[&[(ZONE, "b a"), (REGION, "r")]],
            json!({ZONE: "a", REGION: "r"}),
        ),
        ("portworx-volume", &[&[("k", "v")]], &[&[("k", "v")]], json!({})),
    ];
    for (name, before, after, labels) in rows {
        let stored = to_in_tree(name, json!({"volumeHandle": GCE_DISK}), before).unwrap();
        assert_eq!(
            (spec(&stored)["nodeAffinity"].take(), json!(stored.metadata.labels)),
            (affinity(after), labels),
            "{name}"
        );
    }
}

#[test]
fn each_csi_source_has_its_in_tree_form() {
    let csi = |handle: &str, attributes: Value| json!({"volumeHandle": handle, "fsType": "xfs", "readOnly": true, "volumeAttributes": attributes});
    let rows = [
        (
            "aws-ebs",
            csi("v", json!({"partition": "3"})),
            "awsElasticBlockStore",
            json!({"volumeID": "v", "fsType": "xfs", "readOnly": true, "partition": 3}),
        ),
        (
            "gce-pd",
            csi(GCE_DISK, json!({"partition": ""})),
            "gcePersistentDisk",
            json!({"pdName": "d", "fsType": "xfs", "readOnly": true}),
        ),
        ("cinder", csi("v", json!({})), "cinder", json!({"volumeID": "v", "fsType": "xfs", "readOnly": true})),
        (
            "portworx-volume",
            csi("v", json!({})),
            "portworxVolume",
            json!({"volumeID": "v", "fsType": "xfs", "readOnly": true}),
        ),
        (
            "vsphere-volume",
            csi("v", json!({"initialvolumefilepath": "[ds] a"})),
            "vsphereVolume",
            json!({"volumePath": "[ds] a", "fsType": "xfs"}),
        ),
        (
            "azure-disk",
            csi("https://h/vhds/x", json!({"CachingMode": "None", "FSTYPE": "ext3"})),
            "azureDisk",
            json!({"diskName": "x", "diskURI": "https://h/vhds/x", "kind": "Managed", "cachingMode": "None", "fsType": "ext3", "readOnly": true}),
        ),
        (
            "azure-disk",
            json!({"volumeHandle": AZURE_DISK}),
            "azureDisk",
            json!({"diskName": "d", "diskURI": AZURE_DISK, "kind": "Managed", "fsType": "", "readOnly": false}),
        ),
        (
            "azure-file",
            json!({"volumeAttributes": {"ShareName": "sh", "secretName": "a"}, "nodeStageSecretRef": {"name": "b", "namespace": "ns"}}),
            "azureFile",
            json!({"shareName": "sh", "secretName": "b", "secretNamespace": "ns"}),
        ),
    ];
    for (name, csi, field, expected) in rows {
        assert_eq!(spec(&to_in_tree(name, csi, &[]).unwrap())[field], expected);
    }
    let file = to_in_tree("azure-file", json!({"volumeHandle": "group#acc#sh#more"}), &[]).unwrap();
    assert_eq!(source(&to_csi(file).unwrap())["volumeHandle"], "group#acc#sh#pv#default");
}

#[test]
fn an_inline_volume_gets_a_name_and_a_mode() {
    for (source, name, mode) in [
        (json!({"awsElasticBlockStore": {"volumeID": "aws://z/vol-1"}}), "ebs.csi.aws.com-vol-1", "ReadWriteOnce"),
        (json!({"gcePersistentDisk": {"pdName": "d", "readOnly": true}}), "pd.csi.storage.gke.io-d", "ReadOnlyMany"),
        (json!({"cinder": {"volumeID": "c"}}), "cinder.csi.openstack.org-c", "ReadWriteOnce"),
        (json!({"azureDisk": {"diskURI": "u", "cachingMode": ""}}), "u", "ReadWriteOnce"),
        (json!({"azureFile": {"secretName": "s", "shareName": "sh"}}), "#s#sh#data#ns", "ReadWriteMany"),
        (
            json!({"vsphereVolume": {"volumePath": "p", "storagePolicyName": "x"}}),
            "csi.vsphere.vmware.com-p",
            "ReadWriteOnce",
        ),
        (json!({"portworxVolume": {"volumeID": "9", "readOnly": true}}), "pxd.portworx.com-9", "ReadOnlyMany"),
    ] {
        let volume = inline_to_csi(&from_value(source).unwrap(), "data", "ns").unwrap().unwrap();
        assert_eq!((&*volume.metadata.name, json!(volume.spec.access_modes)), (name, json!([mode])));
        assert!(!volume.spec.csi.unwrap().volume_attributes.contains_key("cachingmode"));
    }
    assert_eq!(inline_to_csi(&PersistentVolumeSpec::default(), "data", "ns"), Ok(None));
}

proptest! {
    #![proptest_config(crate::testing::seeded(512))]

    #[test]
    fn a_round_trip_keeps_the_volume_and_its_zone(name in "[a-z][a-z0-9-]{0,20}", zone in "[a-z]{2}-[a-z]{4}-[1-9][a-f]") {
        for (plugin_name, handle, key) in [
            ("aws-ebs", format!("vol-{name}"), EBS_ZONE),
            ("gce-pd", format!("projects/p/zones/{zone}/disks/{name}"), GCE_ZONE),
            ("cinder", name.clone(), CINDER_ZONE),
            ("azure-disk", format!("{AZURE_DISK}{name}"), AZURE_ZONE),
            ("azure-file", format!("g#a#{name}#x"), "any"),
            ("vsphere-volume", format!("[ds] {name}"), VSPHERE_ZONE),
            ("portworx-volume", name.clone(), "any"),
        ] {
            let csi = json!({"volumeHandle": handle, "volumeAttributes": {"initialvolumefilepath": handle}});
            let back = to_csi(to_in_tree(plugin_name, csi, &[&[(key, &zone)]]).unwrap()).unwrap();
            let identity = |handle: &str| VolumeIdentity::of_handle(Some(plugin(plugin_name)), handle);
            prop_assert!(VolumeIdentity::of(Some(plugin(plugin_name)), back.clone()).unwrap().may_equal(identity(&handle)));
            prop_assert!(!identity(&handle.replace(&name, "other_name")).may_equal(identity(&handle)));
            prop_assert_eq!(topology::values(&back, key), [zone.clone()]);
        }
    }

    #[test]
    fn any_handle_or_zone_is_translated_or_named_in_an_error(text in "(aws://|http|projects/)?([a-zé€0-9]{0,3}(-|/|#|__)?){0,8}") {
        for plugin in PLUGINS {
            let name = plugin.in_tree_name().trim_start_matches("kubernetes.io/");
            let source = json!({"volumeID": text, "pdName": text, "diskURI": text, "kind": text, "volumePath": text, "secretName": text});
            let fields = ["awsElasticBlockStore", "gcePersistentDisk", "cinder", "azureDisk", "azureFile", "vsphereVolume", "portworxVolume"];
            let outward = fields.map(|field| to_csi(volume(json!({field: source}), &json!({ZONE: text}), &[])).err());
            let inward = [&*text, GCE_DISK].map(|handle| to_in_tree(name, json!({"volumeHandle": handle}), &[&[(ZONE, &text)]]).err());
            for error in outward.into_iter().chain(inward).chain([plugin.repair_handle(&text, &text).err()]).flatten() {
                let is_at_fault = text.contains(&error.value) || error.value == GCE_DISK;
                prop_assert!(is_at_fault && error.to_string().starts_with(error.field), "{error}");
            }
        }
    }
}
