//! What follows a `CreateVolume` that may still be running or has failed for good, and which PV its volume gets.

use std::collections::HashSet;

use crate::{
    journal::{ORPHAN_LABEL, POLICY, crash_in_mid_create, entries, is_kept_as_orphan, nothing_remains, until_clear},
    prelude::*,
};

scenarios! {
    same: [
        an_open_call_is_finished_and_its_volume_deleted_after_the_claim_has_gone,
        an_open_call_is_finished_and_its_volume_retained_if_the_class_says_so,
        a_claim_binds_once_the_class_that_names_a_wrong_server_is_replaced,
        a_class_that_is_replaced_by_retain_while_calls_time_out_gives_retain,
    ],
    differs: [
        an_open_call_is_repeated_unchanged_until_a_final_answer,
        a_class_that_is_replaced_after_an_open_call_brings_a_warning,
        a_class_that_is_replaced_after_a_final_answer_brings_no_warning,
        retain_wins_when_the_class_is_replaced_during_a_call,
        retain_wins_when_the_class_is_replaced_during_a_restart,
        final_answers_end_the_work_when_the_claim_is_deleted,
        final_answers_end_the_work_when_the_claim_binds_to_another_pv,
        a_final_answer_after_an_open_call_gets_three_more_tries_and_a_warning,
        a_volume_that_follows_a_final_answer_becomes_an_orphan,
        an_open_call_leaves_an_orphan_when_claim_and_class_are_gone,
    ],
}

const TIMES_OUT: Act<Create> = Act::ServeThenFail(Code::DeadlineExceeded);

/// Waits until a marker claim has been retried so often that any other retry would have come too. It needs
/// [`QUICK_RETRIES`], and replaces the driver's script.
pub async fn until_retries_were_due(w: &World) -> Result<()> {
    let class = w.named_class("marker", json!({"parameters": {"marker": "yes"}})).await?;
    let is_marker = |request: &Create| request.parameters.contains_key("marker");
    w.driver.script::<Create>(move |request| if is_marker(request) { Act::fail(Code::Internal) } else { Act::Serve });
    w.claim("marker", json!({"spec": {"storageClassName": class.name}})).await?;
    wait::until("the marker's retries", || {
        w.driver.calls::<Create>().into_iter().filter(is_marker).count() >= MARKER_CALLS
    })
    .await
}

/// A claim whose calls time out although they make its volume, and its PV.
async fn timing_out(w: &World) -> Result<(Object, Object)> {
    w.driver.script(|_| TIMES_OUT);
    let claim = w.claim("data", json!({})).await?;
    claim.event("ProvisioningFailed", "DeadlineExceeded").await?;
    Ok((claim.clone(), w.future_volume(&claim).await?))
}

async fn replace(w: &World, class: &Object, special: Value) -> Result<()> {
    class.delete().await?;
    w.class(special).await.map(drop)
}

async fn an_open_call_is_finished_and_its_volume_deleted_after_the_claim_has_gone(w: &mut World) -> Result<()> {
    let _provisioner = w.start(Provisioner, QUICK_RETRIES).await?;
    w.class(json!({})).await?;
    let (claim, volume) = timing_out(w).await?;
    claim.delete_and_wait().await?;
    w.driver.call::<Create>(w.driver.count::<Create>() + 2).await?;
    w.driver.release();
    nothing_remains(w, &volume).await?;
    assert!(volume.events("UnfinishedVolume").await?.is_empty());
    Ok(())
}

async fn an_open_call_is_finished_and_its_volume_retained_if_the_class_says_so(w: &mut World) -> Result<()> {
    let _provisioner = w.start(Provisioner, QUICK_RETRIES).await?;
    w.class(json!({"reclaimPolicy": "Retain"})).await?;
    let (claim, volume) = timing_out(w).await?;
    claim.delete_and_wait().await?;
    w.driver.release();
    let stored = volume.until_field("/status/phase", "Released").await?;
    assert!(stored.pointer(POLICY).unwrap() == "Retain" && stored["metadata"]["labels"][ORPHAN_LABEL].is_null());
    Ok(())
}

/// The class names a server on which every call fails with `code`, and is then replaced. Gives the claim's PV.
async fn mend_the_class(w: &World, code: Code) -> Result<Object> {
    w.driver.script(move |it: &Create| if it.parameters["server"] == "wrong" { Act::fail(code) } else { Act::Serve });
    let class = w.class(json!({"parameters": {"server": "wrong"}})).await?;
    let claim = w.claim("data", json!({})).await?;
    claim.event("ProvisioningFailed", "scripted failure").await?;
    replace(w, &class, json!({"parameters": {"server": "right"}})).await?;
    w.bound(&claim).await
}

async fn a_claim_binds_once_the_class_that_names_a_wrong_server_is_replaced(w: &mut World) -> Result<()> {
    let _provisioner = w.start(Provisioner, QUICK_RETRIES).await?;
    mend_the_class(w, Code::DeadlineExceeded).await?.until_field(POLICY, "Delete").await?;
    until_clear(w).await
}

async fn a_class_that_is_replaced_after_an_open_call_brings_a_warning(w: &mut World) -> Result<()> {
    let _provisioner = w.start(Provisioner, NO_RETRIES).await?;
    let volume = mend_the_class(w, Code::Unavailable).await?;
    assert_eq!(volume.event("UnfinishedVolume", "the old request may have made").await?["type"], "Warning");
    Ok(())
}

async fn a_class_that_is_replaced_after_a_final_answer_brings_no_warning(w: &mut World) -> Result<()> {
    let provisioner = w.start(Provisioner, NO_RETRIES).await?;
    mend_the_class(w, Code::Internal).await?;
    assert!(!provisioner.log().contains("An unfinished volume"));
    Ok(())
}

async fn a_class_that_is_replaced_by_retain_while_calls_time_out_gives_retain(w: &mut World) -> Result<()> {
    let _provisioner = w.start(Provisioner, QUICK_RETRIES).await?;
    let class = w.class(json!({})).await?;
    let (claim, _) = timing_out(w).await?;
    replace(w, &class, json!({"reclaimPolicy": "Retain"})).await?;
    w.driver.call::<Create>(w.driver.count::<Create>() + 3).await?;
    w.driver.release();
    assert_eq!(w.bound(&claim).await?.read().await?.pointer(POLICY).unwrap(), "Retain");
    Ok(())
}

const POLICY_CHANGES: [(&str, &str); 2] = [("Delete", "Retain"), ("Retain", "Delete")];

async fn retain_wins_when_the_class_is_replaced_during_a_call(w: &mut World) -> Result<()> {
    let _provisioner = w.start(Provisioner, "--timeout=5m").await?;
    for (number, (old, new)) in POLICY_CHANGES.into_iter().enumerate() {
        let class = w.class(json!({"reclaimPolicy": old})).await?;
        let calls = w.driver.count::<Create>();
        w.driver.play::<Create>(vec![Act::Hold]);
        let claim = w.claim(&format!("data{number}"), json!({})).await?;
        w.driver.call::<Create>(calls + 1).await?;
        replace(w, &class, json!({"reclaimPolicy": new})).await?;
        // The marker's PV shows that the provisioner has seen the new class.
        w.bound(&w.claim(&format!("marker{number}"), json!({})).await?).await?.until_field(POLICY, new).await?;
        w.driver.release();
        assert_eq!(w.bound(&claim).await?.read().await?.pointer(POLICY).unwrap(), "Retain", "{old} to {new}");
        class.delete().await?;
    }
    Ok(())
}

async fn retain_wins_when_the_class_is_replaced_during_a_restart(w: &mut World) -> Result<()> {
    for (old, new) in POLICY_CHANGES {
        let class = w.class(json!({"reclaimPolicy": old})).await?;
        let (claim, volume) = crash_in_mid_create(w, json!({})).await?;
        replace(w, &class, json!({"reclaimPolicy": new})).await?;
        let _provisioner = w.start(Provisioner, "").await?;
        w.bound(&claim).await?;
        assert_eq!(volume.read().await?.pointer(POLICY).unwrap(), "Retain", "{old} to {new}");
        until_clear(w).await?;
        claim.delete_and_wait().await?;
        class.delete().await?;
    }
    Ok(())
}

async fn an_open_call_is_repeated_unchanged_until_a_final_answer(w: &mut World) -> Result<()> {
    let key = w.enable_topology();
    w.node("n1", &key, "a").await?;
    let _provisioner = w.start(Provisioner, QUICK_RETRIES).await?;
    w.class(json!({})).await?;
    let (_, volume) = timing_out(w).await?;
    let zones = |request: &Create| request.accessibility_requirements.as_ref().unwrap().requisite.len();
    let calls = || w.driver.calls::<Create>().into_iter().filter(|it| it.name == volume.name).collect::<Vec<_>>();

    // The marker's request shows that the provisioner has seen the new node.
    w.node("n2", &key, "b").await?;
    let mut markers = 0;
    let sees_the_node = async || {
        markers += 1;
        let marker = w.claim(&format!("marker{markers}"), json!({})).await?;
        marker.event("ProvisioningFailed", "").await?;
        anyhow::Ok(w.driver.calls::<Create>().into_iter().find(|request| zones(request) == 2))
    };
    wait::find("a request with both zones", sees_the_node).await?;
    for code in [Code::Cancelled, Code::Unavailable, Code::Aborted, Code::DeadlineExceeded] {
        w.driver.script::<Create>(move |_| Act::fail(code));
        let before = calls().len();
        wait::until("two more calls", || calls().len() >= before + 2).await?;
    }
    let open = calls();
    assert!(zones(&open[0]) == 1 && open.iter().all(|request| *request == open[0]));

    w.driver.script::<Create>(|_| Act::fail(Code::Internal));
    wait::until("a request that is built afresh", || calls().iter().any(|request| zones(request) == 2)).await
}

async fn final_answers_end_the_work_when_the_claim_is_deleted(w: &mut World) -> Result<()> {
    let provisioner = w.start(Provisioner, NO_RETRIES).await?;
    w.class(json!({})).await?;
    let codes =
        [Code::Internal, Code::Unknown, Code::AlreadyExists, Code::DataLoss, Code::NotFound, Code::InvalidArgument];
    w.driver.play::<Create>(codes.map(Act::fail).into());
    let claims = many(codes.len(), async |number| {
        let claim = w.claim(&format!("c{number}"), json!({})).await?;
        claim.event("ProvisioningFailed", "scripted failure").await?;
        anyhow::Ok(claim)
    });
    let claims = claims.await?;
    w.driver.script::<Create>(|_| Act::fail(Code::Internal));
    assert_eq!(entries(&w.api.list("Lease").await?).len(), codes.len());
    many(claims.len(), async |number| claims[number].delete_and_wait().await).await?;
    until_clear(w).await?;
    w.until_claims_reconciled(&provisioner).await?;
    let names: HashSet<_> = w.driver.calls::<Create>().into_iter().map(|request| request.name).collect();
    assert_eq!((names.len(), w.driver.count::<Create>()), (codes.len(), codes.len()));
    assert!(!provisioner.log().contains("An unfinished volume"));
    Ok(())
}

async fn final_answers_end_the_work_when_the_claim_binds_to_another_pv(w: &mut World) -> Result<()> {
    let provisioner = w.start(Provisioner, NO_RETRIES).await?;
    let class = w.class(json!({})).await?;
    w.driver.play::<Create>(vec![Act::fail(Code::Internal)]);
    let claim = w.claim("data", json!({})).await?;
    claim.event("ProvisioningFailed", "Internal").await?;
    let spec = json!({"storageClassName": class.name, "claimRef": {"namespace": w.name, "name": claim.name}});
    w.volume("other", json!({"spec": spec})).await?;
    w.bound(&claim).await?;
    until_clear(w).await?;
    w.until_claims_reconciled(&provisioner).await?;
    assert_eq!(w.driver.count::<Create>(), 1);
    Ok(())
}

/// `InvalidArgument` holds the claim for `--retry-interval-max`, so only a fresh back-off can bring the last tries.
async fn a_final_answer_after_an_open_call_gets_three_more_tries_and_a_warning(w: &mut World) -> Result<()> {
    let provisioner = w.start(Provisioner, "--retry-interval-start=50ms --retry-interval-max=10m").await?;
    w.class(json!({})).await?;
    let mut first = Some(TIMES_OUT);
    w.driver.script(move |_| first.take().unwrap_or(Act::fail(Code::InvalidArgument)));
    let claim = w.claim("data", json!({})).await?;
    let volume = w.future_volume(&claim).await?;
    claim.event("ProvisioningFailed", "InvalidArgument").await?;
    claim.delete().await?;
    let warning = volume.event("UnfinishedVolume", "delete it by hand").await?;
    assert!(warning["type"] == "Warning" && text(&warning["message"]).contains(&volume.name));
    until_clear(w).await?;
    w.until_claims_reconciled(&provisioner).await?;
    assert_eq!((w.driver.count::<Create>(), w.driver.count::<Delete>(), volume.get().await?), (2 + 3, 0, None));
    Ok(())
}

/// Upstream may forget a deleted claim at a final answer, so the volume is not ours to delete.
async fn a_volume_that_follows_a_final_answer_becomes_an_orphan(w: &mut World) -> Result<()> {
    let provisioner = w.start(Provisioner, QUICK_RETRIES).await?;
    w.class(json!({})).await?;
    let (claim, volume) = timing_out(w).await?;
    claim.delete_and_wait().await?;
    w.driver.play::<Create>(vec![Act::fail(Code::Internal)]);
    is_kept_as_orphan(w, &provisioner, &volume).await
}

/// Upstream cannot repeat a call without the class.
async fn an_open_call_leaves_an_orphan_when_claim_and_class_are_gone(w: &mut World) -> Result<()> {
    let provisioner = w.start(Provisioner, QUICK_RETRIES).await?;
    let class = w.class(json!({})).await?;
    let (claim, volume) = timing_out(w).await?;
    claim.delete_and_wait().await?;
    class.delete().await?;
    w.driver.release();
    is_kept_as_orphan(w, &provisioner, &volume).await
}
