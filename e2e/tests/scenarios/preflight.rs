//! `csi-preflight`.

use std::{path::Path, process::Command};

use crate::prelude::*;

scenarios! {
    differs: [preflight_reports_what_migration_would_break_and_when_it_cannot_tell @ Alone],
}

/// Gives the exit code and the report.
fn run(w: &World, kubeconfig: &Path, arguments: &[&str]) -> Result<(i32, String)> {
    let output =
        Command::new(w.binaries.own("csi-preflight")).env("KUBECONFIG", kubeconfig).args(arguments).output()?;
    Ok((output.status.code().unwrap(), String::from_utf8(output.stdout)?))
}

async fn preflight_reports_what_migration_would_break_and_when_it_cannot_tell(w: &mut World) -> Result<()> {
    const EBS: &str = "kubernetes.io/aws-ebs";
    let admin = w.plane.admin_kubeconfig.clone();
    let report = |w: &World, code| {
        let (exit, text) = run(w, &admin, &["--context", "test", "-o", "json"])?;
        assert_eq!(exit, code, "{text}");
        anyhow::Ok(serde_json::from_str::<Value>(&text)?)
    };
    assert_eq!(report(w, 0)?, json!({"verdict": "ready", "plugins": [], "findings": []}));

    // More PVs than one page holds.
    w.driver.storage().name = "ebs.csi.aws.com".into();
    let ebs = |id: &str| json!({"awsElasticBlockStore": {"volumeID": id}});
    let volumes =
        many(2010, async |number| w.volume(&format!("v{number}"), json!({"spec": ebs("vol-1")})).await).await?;
    w.class(json!({"provisioner": EBS})).await?;
    w.pod("user", ebs("vol-2"), &[], json!({})).await?;
    let ready = w.csi_node("ready", &[]).await?;
    let migrated = json!({"metadata": {"annotations": {"storage.alpha.kubernetes.io/migrated-plugins": format!("kubernetes.io/cinder,{EBS}")}}});
    ready.patch(migrated.clone()).await?;
    let behind = w.api.create("Node", &w.own("behind"), json!({})).await?;
    behind.patch_status(json!({"volumesAttached": [{"name": format!("{EBS}/vol-9"), "devicePath": "/dev/x"}]})).await?;
    let attachment = w.attachment("a", &volumes[0], "behind").await?;
    w.api
        .create("Lease", "external-attacher-leader-ebs-csi-aws-com", json!({"spec": {"holderIdentity": "gone"}}))
        .await?;
    let expected = json!([{
        "plugin": EBS, "driver": "ebs.csi.aws.com", "storageClasses": 1, "persistentVolumes": 2010, "inlineVolumes": 1, "hasCsiDriver": false,
        "leases": [{"name": format!("{}/external-attacher-leader-ebs-csi-aws-com", w.name), "holder": "gone", "isHeld": false}],
        "nodesWithoutDriver": [behind.name],
        "skewedNodes": [{"node": behind.name, "attachments": [format!("{EBS}/vol-9"), attachment.name]}],
    }]);
    assert_eq!(report(w, 1)?["plugins"], expected);
    let table = run(w, &admin, &[])?.1;
    assert!(
        table.starts_with("PLUGIN")
            && table.contains("What to do: Install the driver ebs.csi.aws.com")
            && table.ends_with("Not ready.\n")
    );

    w.api.create("CSIDriver", "ebs.csi.aws.com", json!({"spec": {}})).await?;
    w.csi_node("behind", &[]).await?.patch(migrated).await?;
    assert_eq!(report(w, 0)?["findings"][0]["severity"], "warning");

    w.volume("odd", json!({"spec": ebs("aws://zone/odd")})).await?;
    w.volume("ceph", json!({"spec": {"rbd": {"monitors": ["m"], "image": "i"}}})).await?;
    w.pod("gluster", json!({"glusterfs": {"endpoints": "e", "path": "p"}}), &[], json!({})).await?;
    w.pod(
        "blob",
        json!({"azureDisk": {"diskName": "d", "diskURI": "https://h/vhds/d", "kind": "Shared"}}),
        &[],
        json!({}),
    )
    .await?;
    w.named_class(
        "lossy",
        json!({"provisioner": "kubernetes.io/vsphere-volume", "parameters": {"datastore": "d", "colour": "red"}}),
    )
    .await?;
    let findings = report(w, 1)?["findings"].take();
    for (subject, problem) in [
        ("-odd", "volumeID"),
        ("-ceph", "no migration"),
        ("/gluster", "no migration"),
        ("/blob", "azureDisk.kind"),
        ("-lossy", "parameters colour"),
    ] {
        let finding =
            findings.as_array().unwrap().iter().find(|finding| text(&finding["subject"]).contains(subject)).unwrap();
        assert!(text(&finding["problem"]).contains(problem) && !text(&finding["remedy"]).is_empty(), "{finding}");
    }

    for (driver, code, subjects) in [("ebs.csi.aws.com", 1, 2), ("pd.csi.storage.gke.io", 0, 0), ("disk.test", 0, 0)] {
        let (exit, text) = run(w, &admin, &["--driver", driver, "-o", "json"])?;
        let findings = serde_json::from_str::<Value>(&text)?["findings"].take();
        assert_eq!((exit, findings.as_array().unwrap().len()), (code, subjects), "{text}");
    }

    w.expects_refusals = true;
    let (code, table) = run(w, &w.kubeconfig(Provisioner).await?, &[])?;
    assert!(code == 2 && table.contains("permission to list pods") && table.ends_with("Cannot tell.\n"), "{table}");
    assert!(w.plane.audit(&w.name)?.iter().all(|request| ["list", "get"].contains(&text(&request["verb"]))));
    for arguments in [["--context", "absent"], ["--kubeconfig", "/absent"], ["-o", "yaml"]] {
        assert_eq!(run(w, &admin, &arguments)?, (2, String::new()));
    }
    Ok(())
}
