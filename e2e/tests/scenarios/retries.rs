//! What many failing claims cost the API server, counted in its audit log.

use std::collections::{BTreeMap, HashMap};

use crate::{journal::deny_pvs, prelude::*};

scenarios! {
    same: [a_retry_after_a_final_answer_costs_no_request @ Heavy],
    differs: [refused_pv_writes_share_a_bounded_rate_and_repeat_no_call @ Heavy @ Since(30)],
}

const CLAIMS: usize = 300;

/// The provisioner's requests, other than watches and Events, by verb and resource.
fn tally(w: &World) -> Result<BTreeMap<String, usize>> {
    let mut tally = BTreeMap::new();
    for request in w.plane.audit(&w.name)? {
        let (verb, resource) = (text(&request["verb"]), text(&request["objectRef"]["resource"]));
        if verb != "watch" && resource != "events" {
            *tally.entry(format!("{verb} {resource}")).or_default() += 1;
        }
    }
    Ok(tally)
}

/// Claims that Kubernetes has no cause to change, so that only a retry brings another reconcile.
async fn settled_claims(w: &World) -> Result<()> {
    let keys = ["volume.kubernetes.io/storage-provisioner", "volume.beta.kubernetes.io/storage-provisioner"];
    let special = json!({"metadata": {"annotations": {keys[0]: w.driver_name(), keys[1]: w.driver_name()}}});
    many(CLAIMS, async |number| w.claim(&format!("c{number}"), special.clone()).await).await.map(drop)
}

async fn until_each_has_had(w: &World, calls: usize) -> Result<()> {
    wait::until(&format!("{calls} calls for each claim"), || {
        let mut counts = HashMap::<_, usize>::new();
        for request in w.driver.calls::<Create>() {
            *counts.entry(request.name).or_default() += 1;
        }
        counts.values().filter(|count| **count >= calls).count() >= CLAIMS
    })
    .await
}

async fn a_retry_after_a_final_answer_costs_no_request(w: &mut World) -> Result<()> {
    w.class(json!({})).await?;
    w.driver.script::<Create>(|_| Act::fail(Code::Internal));
    settled_claims(w).await?;
    let _provisioner = w.start(Provisioner, "--retry-interval-max=1s").await?;
    until_each_has_had(w, 2).await?;
    let (before, calls) = (tally(w)?, w.driver.count::<Create>());
    w.driver.call::<Create>(calls + 5 * CLAIMS).await?;
    assert_eq!(tally(w)?, before);
    Ok(())
}

/// The marker's retries serve as the clock. Each PV's own back-off is as short as the marker's, so without a shared rate
/// there would be a write for each claim to every call for the marker.
async fn refused_pv_writes_share_a_bounded_rate_and_repeat_no_call(w: &mut World) -> Result<()> {
    const TICKS: usize = 20;
    let binding = deny_pvs(w, &w.class(json!({})).await?).await?;
    let is_marker = |request: &Create| !request.parameters.is_empty();
    w.driver.script::<Create>(move |request| if is_marker(request) { Act::fail(Code::Internal) } else { Act::Serve });
    settled_claims(w).await?;
    let _provisioner = w.start(Provisioner, QUICK_RETRIES).await?;
    let class = w.named_class("marker", json!({"parameters": {"marker": "yes"}})).await?;
    w.claim("marker", json!({"spec": {"storageClassName": class.name}})).await?;
    let ticks = || w.driver.calls::<Create>().into_iter().filter(is_marker).count();
    until_each_has_had(w, 1).await?;
    // The first writes and a burst of a hundred retries are outside the rate.
    let is_begun = || ticks() > 1 && requests(w, "create", "persistentvolumes") >= CLAIMS + 100;
    wait::until("the first writes", is_begun).await?;

    let (mut before, start) = (tally(w)?, ticks());
    wait::until("the marker's retries", || ticks() >= start + TICKS).await?;
    let mut after = tally(w)?;
    let [earlier, later] = [&mut before, &mut after].map(|tally| tally.remove("create persistentvolumes").unwrap());
    assert!(later - earlier < CLAIMS, "{} writes", later - earlier);
    assert_eq!(after, before);

    binding.delete().await?;
    w.api.until_listed("PersistentVolume", "a PV for each claim", |volumes| volumes.len() == CLAIMS).await?;
    assert_eq!(w.driver.calls::<Create>().into_iter().filter(|request| !is_marker(request)).count(), CLAIMS);
    Ok(())
}
