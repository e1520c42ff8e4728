use serde_json::{Value, json};

use super::{
    Manifests, assess,
    report::{Journal, Report, Severity, Swap},
};
use crate::terminal::Verdict;

const PROVISIONER: &str = "example.com/csi-provisioner:v6.0.0";
const REGISTRAR: &str = "example.com/csi-node-driver-registrar:v2.15.0";

fn deployment(containers: &[Value]) -> Value {
    let pod = json!({"serviceAccountName": "driver", "containers": containers});
    json!({"kind": "Deployment", "metadata": {"name": "d", "namespace": "ns"}, "spec": {"template": {"spec": pod}}})
}

fn binding(kind: &str, role_kind: &str, role: &str) -> Value {
    let subjects = json!([{"kind": "ServiceAccount", "namespace": "ns", "name": "driver"}]);
    json!({"kind": kind, "metadata": {"name": role, "namespace": "ns"}, "roleRef": {"kind": role_kind, "name": role}, "subjects": subjects})
}

fn role(kind: &str, rules: &[Value]) -> Vec<Value> {
    let role = json!({"kind": kind, "metadata": {"name": "r", "namespace": "ns"}, "rules": rules});
    vec![role, binding(&format!("{kind}Binding"), kind, "r")]
}

fn everything_in(groups: &[&str]) -> Value {
    json!({"apiGroups": groups, "resources": ["*"], "verbs": ["*"]})
}

fn read(text: &[u8]) -> anyhow::Result<Report> {
    let mut manifests = Manifests::default();
    manifests.read(text)?;
    Ok(assess(&manifests))
}

fn check(objects: &[Value]) -> Report {
    read(json!({"kind": "List", "items": objects}).to_string().as_bytes()).unwrap()
}

fn as_admin(container: Value) -> Report {
    check(&[deployment(&[container]), binding("ClusterRoleBinding", "ClusterRole", "cluster-admin")])
}

#[track_caller]
fn assert_findings(report: &Report, expected: &[(Severity, &str)]) {
    let matches = |(found, (severity, part)): (&super::report::Finding, &(Severity, &str))| {
        found.severity == *severity && found.problem.contains(part)
    };
    let findings = &report.findings;
    assert!(findings.len() == expected.len() && findings.iter().zip(expected).all(matches), "{findings:#?}");
}

#[test]
fn each_container_is_told_apart_by_its_image_and_its_command() {
    for (image, command, expected) in [
        (PROVISIONER, json!(null), Some(Swap::Changes)),
        ("example.com/csi-external-health-monitor-controller:v0.9.0", json!(null), Some(Swap::Remains)),
        ("example.com/vendor/all-in-one:1", json!(["/csi-resizer"]), Some(Swap::Bundled)),
        ("example.com/vendor/all-in-one:1", json!(["sh", "-c", "exec /bin/csi-resizer -v 5"]), Some(Swap::Bundled)),
        ("example.com/outrigger:v0.1.0", json!(["/csi-attacher"]), Some(Swap::Done)),
        ("example.com/vendor/driver:1", json!(["/driver", "--name=csi-attacher"]), None),
    ] {
        let report = as_admin(json!({"image": image, "command": command}));
        assert_eq!(report.containers.first().map(|it| it.swap), expected, "{image} {command}");
    }
}

#[test]
fn every_refused_flag_is_reported() {
    use Severity::{Blocker, Warning};
    let env = json!([
        {"name": "T", "value": "5s"},
        {"name": "BAD", "value": "soon"},
        {"name": "HIDDEN", "valueFrom": {"configMapKeyRef": {"name": "c", "key": "k"}}},
    ]);
    for (line, expected) in [
        ("--timeout=$(T) -v 5 --leader-election --feature-gates=Topology=true,HonorPVReclaimPolicy=true", &[][..]),
        ("--volume-name-uuid-length -1 --logtostderr --csi-address $(HIDDEN)", &[]),
        (
            "--timout=5s --provisioner x --worker-threads=many",
            &[(Blocker, "did you mean --timeout"), (Blocker, "--provisioner"), (Blocker, "many")],
        ),
        (
            "--timeout=$(BAD) --timeout=$$(T) --timeout=$(UNSET)",
            &[(Blocker, "soon"), (Blocker, "\"$(T)\""), (Blocker, "$(UNSET)")],
        ),
        (
            "--feature-gates=Topolgy=true --logging-format=xml",
            &[(Blocker, "did you mean Topology"), (Blocker, "text or json")],
        ),
        ("--timeout=$(HIDDEN) --odd=$(HIDDEN)", &[(Blocker, "--odd"), (Warning, "--timeout comes from outside")]),
        ("--leader-election false", &[(Warning, "read as true")]),
        ("--version --timeout", &[(Blocker, "its version"), (Blocker, "needs a value")]),
    ] {
        let args: Vec<_> = line.split(' ').collect();
        assert_findings(&as_admin(json!({"image": PROVISIONER, "args": args, "env": env})), expected);
    }
}

#[test]
fn a_command_line_that_fails_the_programs_own_checks_is_a_blocker() {
    use Severity::{Blocker, Warning};
    let env = json!([{"name": "HIDDEN", "valueFrom": {"configMapKeyRef": {"name": "c", "key": "k"}}}]);
    for (program, line, expected) in [
        ("csi-attacher", "--http-endpoint=:1 --metrics-address=:2", &[(Blocker, "only one of")][..]),
        ("csi-attacher", "--worker-threads=0", &[(Blocker, "at least 1")]),
        ("csi-attacher", "--http-endpoint=8080", &[(Blocker, "expected host:port")]),
        ("csi-attacher", "--http-endpoint=:$(HIDDEN)", &[]),
        ("csi-attacher", "--csi-address=$(HIDDEN) --worker-threads=0", &[(Blocker, "at least 1")]),
        ("csi-attacher", "--csi-address=$(HIDDEN) --http-endpoint=1", &[(Warning, "expected host:port")]),
        ("csi-provisioner", "--volume-name-uuid-length=33", &[(Blocker, "from -1 to 32")]),
        ("csi-provisioner", "--enable-capacity", &[(Blocker, "variable NAMESPACE")]),
        ("csi-provisioner", "--claim-labels=*/team", &[(Blocker, "--claim-labels")]),
        ("csi-resizer", "--csi-address=localhost:1", &[(Blocker, "is TCP")]),
        ("csi-resizer", "--node-deployment", &[(Blocker, "NODE_NAME")]),
        ("csi-snapshotter", "--snapshot-name-prefix=", &[(Blocker, "is empty")]),
        ("snapshot-controller", "--leader-election --leader-election-lease-duration=5s", &[(Blocker, "must exceed")]),
        ("csi-node-driver-registrar", "-v=5", &[(Blocker, "is required")]),
        ("csi-node-driver-registrar", "--kubelet-registration-path=$(HIDDEN)", &[]),
        ("livenessprobe", "--http-endpoint=:1 --health-port=2", &[(Blocker, "excludes")]),
    ] {
        let args: Vec<_> = line.split(' ').collect();
        assert_findings(&as_admin(json!({"image": program, "args": args, "env": env})), expected);
    }
}

#[test]
fn a_container_is_checked_in_the_environment_of_its_pod() {
    let per_node = json!({"image": "csi-resizer", "args": ["--node-deployment"], "envFrom": [{"configMapRef": {}}]});
    assert_findings(&as_admin(per_node), &[]);
    let mut workload = deployment(&[json!({"image": "livenessprobe", "args": [r"--csi-address=C:\csi\csi.sock"]})]);
    assert_findings(&check(std::slice::from_ref(&workload)), &[(Severity::Blocker, "--csi-address")]);
    workload["spec"]["template"]["spec"]["nodeSelector"] = json!({"kubernetes.io/os": "windows"});
    assert_findings(&check(&[workload]), &[]);
}

#[test]
fn the_rules_for_groups_are_checked_only_if_groups_are_asked_for() {
    let rbac = role("ClusterRole", &[everything_in(&["", "snapshot.storage.k8s.io"])]);
    for (flag, is_reported) in [("-v=2", false), ("--feature-gates=CSIVolumeGroupSnapshot=true", true)] {
        let report =
            check(&[rbac.clone(), vec![deployment(&[json!({"image": "csi-snapshotter", "args": [flag]})])]].concat());
        let prints_rules = json!(report.rbac).to_string().contains("volumegroupsnapshotcontents/status");
        assert_eq!((report.verdict, prints_rules), (Verdict::Ok, is_reported), "{flag}");
    }
}

#[test]
fn whatever_needs_a_shell_or_another_image_is_reported() {
    use Severity::{Blocker, Unknown, Warning};
    let args = ["--kubelet-registration-path=/csi.sock"];
    let exec = |program: &str| json!({"exec": {"command": [program, "-c", "true"]}});
    let operator =
        json!({"image": "operator", "env": [{"name": "IMAGE", "value": PROVISIONER}, {"name": "N", "value": 5}]});
    for (container, expected) in [
        (json!({"image": REGISTRAR, "args": args, "livenessProbe": exec("/csi-node-driver-registrar")}), &[][..]),
        (json!({"image": REGISTRAR, "args": args, "command": ["csi-node-driver-registrar.exe"]}), &[]),
        (json!({"image": REGISTRAR, "args": args, "livenessProbe": exec("ls")}), &[(Blocker, "livenessProbe runs ls")]),
        (
            json!({"image": REGISTRAR, "args": args, "lifecycle": {"preStop": exec("/bin/sh")}}),
            &[(Warning, "preStop runs /bin/sh")],
        ),
        (
            json!({"image": REGISTRAR, "args": args, "lifecycle": {"postStart": exec("/bin/sh")}}),
            &[(Blocker, "postStart")],
        ),
        (json!({"image": PROVISIONER, "command": ["sh", "-c", "/csi-provisioner"]}), &[(Blocker, "command runs sh")]),
        (
            json!({"image": "vendor", "command": ["/bin/csi-resizer"]}),
            &[(Blocker, "only /csi-resizer"), (Warning, "bundled")],
        ),
        (json!({"image": "example.com/csi-attacher:v3.5.0"}), &[(Warning, "ext4")]),
        (json!({"image": "example.com/csi-provisioner:v4.0.1"}), &[(Warning, "deleted before its claim")]),
        (operator, &[(Unknown, "no container"), (Warning, "the variable IMAGE")]),
    ] {
        assert_findings(&as_admin(container), expected);
    }
}

#[test]
fn the_rbac_to_add_is_exactly_what_is_missing() {
    use Severity::{Blocker, Unknown, Warning};
    let base = role("ClusterRole", &[everything_in(&["", "storage.k8s.io"])]);
    let leases = everything_in(&["coordination.k8s.io"]);
    let mut one_lease = leases.clone();
    one_lease["resourceNames"] = json!(["disk"]);
    let create = json!({"apiGroups": ["*"], "resources": ["leases"], "verbs": ["create"]});
    let with = |rules: &[Value]| [base.clone(), role("Role", rules)].concat();
    let aggregated = vec![
        json!({"kind": "ClusterRole", "metadata": {"name": "r"}, "aggregationRule": {"clusterRoleSelectors": [{"matchLabels": {"a": "b"}}]}}),
        json!({"kind": "ClusterRole", "metadata": {"name": "part", "labels": {"a": "b"}}, "rules": [everything_in(&["*"])]}),
        binding("ClusterRoleBinding", "ClusterRole", "r"),
    ];
    for (rbac, flags, journal, expected) in [
        (with(std::slice::from_ref(&leases)), "--leader-election", Journal::On, &[][..]),
        (aggregated, "--leader-election", Journal::On, &[]),
        (base.clone(), "--journal=false", Journal::Off, &[]),
        (
            base.clone(),
            "-v=2",
            Journal::Off,
            &[(Warning, "get, list, create, update leases in ns: the journal is off")],
        ),
        (
            base.clone(),
            "--leader-election",
            Journal::Off,
            &[(Blocker, "get, update leases"), (Blocker, "create leases"), (Warning, "list leases")],
        ),
        (with(&[one_lease, create]), "--leader-election", Journal::Off, &[(Warning, "get, list, update leases")]),
        (with(&[leases]), "--leader-election-namespace=other", Journal::Off, &[(Warning, "in other")]),
        (vec![], "-v=2", Journal::Unknown, &[(Unknown, "no binding")]),
        (
            vec![binding("RoleBinding", "ClusterRole", "edit")],
            "-v=2",
            Journal::Unknown,
            &[(Unknown, "ClusterRole edit")],
        ),
    ] {
        let mut objects = [rbac, vec![deployment(&[json!({"image": PROVISIONER, "args": [flags]})])]].concat();
        let report = check(&objects);
        assert_findings(&report, expected);
        assert_eq!(report.containers[0].journal, Some(journal), "{flags}");
        assert_eq!(report.rbac.is_empty(), expected.is_empty() || journal == Journal::Unknown, "{flags}");
        if !report.rbac.is_empty() {
            objects.extend(report.rbac);
            let mended = check(&objects);
            assert_findings(&mended, &[]);
            assert_eq!((mended.verdict, mended.containers[0].journal), (Verdict::Ok, Some(Journal::On)));
        }
    }
}

#[test]
fn no_rbac_is_offered_for_the_workloads_of_all_namespaces() {
    for has_all_namespaces in [false, true] {
        let mut manifests = Manifests { has_all_roles: true, has_all_namespaces, ..Manifests::default() };
        manifests.add("Deployment", deployment(&[json!({"image": PROVISIONER})])).unwrap();
        let report = assess(&manifests);
        assert_eq!((report.verdict, report.rbac.is_empty()), (Verdict::Problem, has_all_namespaces));
    }
}

#[test]
fn update_stands_in_for_patch_on_the_status_of_a_snapshots_content() {
    let rule = |resources: &[&str], verb: &str| json!({"apiGroups": ["*"], "resources": resources, "verbs": [verb]});
    let others = rule(&["events", "volumesnapshotcontents", "volumesnapshotclasses"], "*");
    let lacks_patch = [(Severity::Blocker, "patch volumesnapshotcontents/status")];
    for (verb, expected) in [("patch", &[][..]), ("update", &[]), ("get", &lacks_patch)] {
        let rbac = role("ClusterRole", &[others.clone(), rule(&["volumesnapshotcontents/status"], verb)]);
        assert_findings(&check(&[rbac, vec![deployment(&[json!({"image": "csi-snapshotter"})])]].concat()), expected);
    }
}

#[test]
fn a_provisioner_beside_an_attacher_must_see_attachments() {
    let others = json!({"apiGroups": ["storage.k8s.io"], "resources": ["storageclasses", "csinodes"], "verbs": ["*"]});
    let rbac = role("ClusterRole", &[everything_in(&["", "coordination.k8s.io"]), others]);
    let [provisioner, attacher] = [PROVISIONER, "csi-attacher"].map(|image| json!({"name": image, "image": image}));
    assert_findings(&check(&[rbac.clone(), vec![deployment(std::slice::from_ref(&provisioner))]].concat()), &[]);
    let report = check(&[rbac, vec![deployment(&[provisioner, attacher])]].concat());
    assert!(report.findings[0].problem.contains("no volume is deleted"), "{:#?}", report.findings);
}

#[test]
fn files_as_people_save_them_give_the_same_result() {
    let containers = [json!({"name": "p", "image": PROVISIONER, "args": ["--odd"], "lifecycle": null})];
    let objects =
        [role("ClusterRole", &[everything_in(&["", "storage.k8s.io"])]), vec![deployment(&containers)]].concat();
    let clean = serde_saphyr::to_string_multiple(&objects).unwrap();
    let result = |text: &[u8]| serde_json::to_value(read(text).unwrap()).unwrap();
    let expected = result(clean.as_bytes());
    assert_eq!((&expected["verdict"], &expected["containers"][0]["journal"]), (&json!("problem"), &json!("off")));
    let utf16: Vec<_> = format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for (name, text) in [
        ("CRLF", clean.replace('\n', "\r\n").into_bytes()),
        ("BOM", format!("\u{feff}{clean}").into()),
        ("UTF-16", utf16),
        ("empty documents", format!("---\n# Source: a\n---\n{}\n---\n", clean.replace("---", "---\n\n--- # b")).into()),
        ("a repeated key", clean.replace("kind: Deployment", "kind: Odd\nkind: Deployment").into()),
        ("a List", serde_saphyr::to_string(&json!({"kind": "List", "items": objects})).unwrap().into()),
        ("JSON", serde_json::to_vec_pretty(&json!({"kind": "List", "items": objects})).unwrap()),
    ] {
        assert_eq!(result(&text), expected, "{name}");
    }
}

#[test]
fn a_workload_without_a_namespace_has_that_of_its_binding() {
    let mut workload = deployment(&[json!({"image": PROVISIONER})]);
    workload["metadata"]["namespace"].take();
    let report = check(&[workload, binding("ClusterRoleBinding", "ClusterRole", "cluster-admin")]);
    assert_eq!((report.verdict, report.containers[0].workload.as_str()), (Verdict::Ok, "Deployment ns/d"));
}

#[test]
fn bad_input_names_its_cause() {
    for (text, part) in [
        ("", "no Kubernetes object"),
        ("replicas: 2", "no Kubernetes object"),
        ("kind: Pod\nspec: [\n", "line"),
        ("kind: Pod\nmetadata: {name: a}\nspec: {containers: 5}", "the Pod \"a\" is malformed"),
        (&"[".repeat(10_000), "line"),
    ] {
        let error = read(text.as_bytes()).err().map(|error| format!("{error:#}")).unwrap_or_default();
        assert!(error.contains(part), "{error}");
    }
    let endless = Manifests::default().read(std::io::repeat(b'#')).unwrap_err();
    assert_eq!(endless.to_string(), "it is larger than 64 MiB");
}
