//! Journals of format 1, as release 0.1 left them when it was killed.
//!
//! Each sample in `samples/journal-1` has the Lease, the StorageClass, the request that the driver had received, and the
//! UID of the provisioner Secret if there was one. Every later release must settle them.

use crate::{
    journal::{is_kept_as_orphan, until_clear},
    prelude::*,
};

scenarios! {
    differs: [
        an_open_entry_of_release_0_1_is_settled,
        an_unclear_entry_of_release_0_1_is_settled,
        an_abandoned_entry_of_release_0_1_is_settled,
        an_entry_of_release_0_1_with_a_topology_list_is_settled,
        the_proof_in_an_entry_of_release_0_1_still_holds,
        an_entry_of_release_0_1_still_serves_its_waiting_claim,
    ],
}

fn read(name: &str) -> std::io::Result<String> {
    std::fs::read_to_string(format!("{}/tests/scenarios/samples/journal-1/{name}.json", env!("CARGO_MANIFEST_DIR")))
}

/// Makes the driver the sample's and stores its Lease. Gives the sample, and the PV that its entry names.
async fn restore(w: &World, sample: &str) -> Result<(Value, Object)> {
    let sample: Value = serde_json::from_str(sample)?;
    w.driver.storage().name = text(&sample["class"]["provisioner"]).into();
    w.api.create("Lease", text(&sample["lease"]["metadata"]["name"]), sample["lease"].clone()).await?;
    let volume = w.api.object("PersistentVolume", text(&sample["request"]["name"]));
    Ok((sample, volume))
}

fn assert_repeated(w: &World, sample: &Value) {
    assert_eq!(w.driver.calls::<Create>().iter().map(shown).collect::<Vec<_>>(), [sample["request"].clone()]);
}

/// The sample's claim and class are gone, so its request is repeated from the entry alone.
async fn settle(w: &World, name: &str) -> Result<Value> {
    let (sample, volume) = restore(w, &read(name)?).await?;
    is_kept_as_orphan(w, &w.start(Provisioner, "").await?, &volume).await?;
    assert_repeated(w, &sample);
    volume.read().await
}

async fn an_open_entry_of_release_0_1_is_settled(w: &mut World) -> Result<()> {
    let spec = settle(w, "open").await?["spec"].take();
    assert_eq!((&spec["mountOptions"], &spec["csi"]["fsType"]), (&json!(["noatime"]), &json!("xfs")));
    Ok(())
}

async fn an_unclear_entry_of_release_0_1_is_settled(w: &mut World) -> Result<()> {
    settle(w, "unclear").await.map(drop)
}

async fn an_abandoned_entry_of_release_0_1_is_settled(w: &mut World) -> Result<()> {
    settle(w, "abandoned").await.map(drop)
}

async fn an_entry_of_release_0_1_with_a_topology_list_is_settled(w: &mut World) -> Result<()> {
    w.enable_topology();
    let volume = settle(w, "topology").await?;
    let terms = &volume["spec"]["nodeAffinity"]["required"]["nodeSelectorTerms"];
    assert_eq!(terms[0]["matchExpressions"][0]["values"], json!(["b"]));
    Ok(())
}

/// No Secret can be created with a given UID, so the proxy puts the sample's into the API server's answer.
async fn the_proof_in_an_entry_of_release_0_1_still_holds(w: &mut World) -> Result<()> {
    let (sample, volume) = restore(w, &read("secret")?).await?;
    w.api.create("Namespace", "sample-secret", json!({})).await?;
    w.api.within("sample-secret").create("Secret", "login", json!({"stringData": {"key": "seven"}})).await?;
    w.grant(Provisioner, "secrets", "get").await?;
    let (provisioner, proxy) = w.start_behind_proxy(Provisioner, QUICK_RETRIES).await?;
    volume.event("UnfinishedVolume", "does not prove").await?;
    assert_eq!(w.driver.count::<Create>(), 0);

    let uid = sample["secretUid"].clone();
    proxy.judge(move |line| {
        let uid = uid.clone();
        let set_uid = move |secret: &mut Value| secret["metadata"]["uid"] = uid.clone();
        if line.contains("/secrets/") { Verdict::rewrite(set_uid) } else { Verdict::Pass }
    });
    is_kept_as_orphan(w, &provisioner, &volume).await?;
    assert_repeated(w, &sample);
    assert_eq!(w.driver.call::<Create>(1).await?.secrets, secret_data("seven"));
    Ok(())
}

/// The API server chooses UIDs, so the sample is given those of this scenario's claim and class.
async fn an_entry_of_release_0_1_still_serves_its_waiting_claim(w: &mut World) -> Result<()> {
    let stored = read("waiting")?;
    let original: Value = serde_json::from_str(&stored)?;
    let class = &original["class"];
    w.api.create("Namespace", "sample-waiting", json!({})).await?;
    let name = text(&class["metadata"]["name"]);
    let live = w.api.create("StorageClass", name, merged(class.clone(), json!({"metadata": {"uid": null}}))).await?;
    let spec = json!({"storageClassName": name, "accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    let claim = w.api.within("sample-waiting").create("PersistentVolumeClaim", "data", json!({"spec": spec})).await?;
    claim.until("its provisioner", |claim| claim["metadata"]["annotations"].is_object()).await?;
    let stored = stored
        .replace(text(&original["request"]["name"]).trim_start_matches("pvc-"), &claim.uid().await?)
        .replace(text(&class["metadata"]["uid"]), &live.uid().await?);

    // The sample was written with `--extra-create-metadata`, so a request that was built afresh would differ.
    let (sample, volume) = restore(w, &stored).await?;
    let _provisioner = w.start(Provisioner, "").await?;
    assert_eq!(w.bound(&claim).await?.name, volume.name);
    assert_eq!(volume.read().await?["spec"]["persistentVolumeReclaimPolicy"], "Delete");
    assert_repeated(w, &sample);
    until_clear(w).await
}
