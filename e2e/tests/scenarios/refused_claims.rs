//! A claim that the driver only ever refuses leaves nothing behind, and costs other claims and etcd nothing.

use std::collections::HashSet;

use crate::{
    election::BRISK,
    fixtures::warnings,
    journal::{ACTIVE, entries, is_kept_as_orphan, nothing_remains, until_clear},
    prelude::*,
};

scenarios! {
    same: [
        refused_claims_get_no_volume_after_a_clean_restart,
        a_refused_zone_is_forgotten_across_a_restart,
        a_refused_zone_is_forgotten_across_a_crash,
        a_volume_is_deleted_if_its_claim_goes_during_a_call_that_follows_an_error,
        a_volume_is_deleted_if_its_claim_goes_during_a_call_that_follows_a_crash,
    ],
    differs: [
        refused_entries_go_while_a_shutdown_waits_for_a_call,
        refused_entries_go_when_the_drivers_capabilities_change,
        refused_entries_go_when_the_lease_is_lost,
        refused_entries_give_way_to_a_slow_volume @ Heavy,
        a_volume_that_is_only_in_memory_is_named_at_shutdown,
        a_volume_that_only_had_unclear_errors_is_named_once,
        nodes_that_join_cause_no_write_for_refused_claims @ Heavy,
        the_journal_is_active_again_once_leases_can_be_written,
    ],
}

/// Claims whose every call is refused for a quota.
async fn refused(w: &World, count: usize) -> Result<Vec<Object>> {
    let is_refused = |request: &Create| request.parameters.contains_key("quota");
    w.driver.script(move |request| if is_refused(request) { Act::fail(Code::ResourceExhausted) } else { Act::Hold });
    let class = w.named_class("full", json!({"parameters": {"quota": "none"}})).await?;
    let special = json!({"spec": {"storageClassName": class.name}});
    let claims = many(count, async |number| w.claim(&format!("c{number}"), special.clone()).await).await?;
    let names = || w.driver.calls::<Create>().into_iter().filter(is_refused).map(|it| it.name).collect::<HashSet<_>>();
    wait::until("a call for each claim", || names().len() == count).await?;
    claims[count - 1].event("ProvisioningFailed", "ResourceExhausted").await?;
    Ok(claims)
}

async fn refused_claims_get_no_volume_after_a_clean_restart(w: &mut World) -> Result<()> {
    let first = w.start(Provisioner, QUICK_RETRIES).await?;
    let claims = refused(w, 5).await?;
    first.terminate().await?;
    assert_eq!(entries(&w.api.list("Lease").await?), []);
    many(claims.len(), async |number| claims[number].delete_and_wait().await).await?;
    w.driver.release();

    let calls = w.driver.count::<Create>();
    let second = w.start(Provisioner, QUICK_RETRIES).await?;
    w.until_claims_reconciled(&second).await?;
    assert_eq!((w.driver.count::<Create>(), w.driver.storage().folders()), (calls, 0));
    assert!(!first.log().contains("volume=") && !second.log().contains("volume="));
    Ok(())
}

async fn refused_entries_go_while_a_shutdown_waits_for_a_call(w: &mut World) -> Result<()> {
    let provisioner = w.start(Provisioner, "--timeout=5m").await?;
    refused(w, 3).await?;
    w.class(json!({})).await?;
    let slow = w.future_volume(&w.claim("slow", json!({})).await?).await?;
    wait::until("the slow call", || !w.driver.history(&slow.name).is_empty()).await?;
    provisioner.signal(Signal::TERM)?;
    let leases = w.api.until_listed("Lease", "one entry", |leases| entries(leases).len() == 1).await?;
    provisioner.ensure_running()?;
    assert!(text(entries(&leases)[0].1).contains(&slow.name));
    Ok(())
}

/// The claims are deleted in a later term, which makes no call for them unless it counts their entries as open.
async fn get_no_call_once_deleted(w: &World, provisioner: &Sidecar, claims: &[Object]) -> Result<()> {
    w.until_claims_reconciled(provisioner).await?;
    let calls = w.driver.count::<Create>();
    many(claims.len(), async |number| claims[number].delete_and_wait().await).await?;
    until_clear(w).await?;
    assert_eq!(w.driver.count::<Create>(), calls);
    Ok(())
}

async fn refused_entries_go_when_the_drivers_capabilities_change(w: &mut World) -> Result<()> {
    let provisioner = w.start(Provisioner, NO_RETRIES).await?;
    let claims = refused(w, 3).await?;
    provisioner.until_idle("claims").await?;
    enable(w, &[ControllerRpc::CloneVolume]);
    w.driver.listen()?;
    wait::until("a second term", || provisioner.log().matches("Started").count() == 2).await?;
    get_no_call_once_deleted(w, &provisioner, &claims).await
}

async fn refused_entries_go_when_the_lease_is_lost(w: &mut World) -> Result<()> {
    let (provisioner, proxy) =
        w.start_behind_proxy(Provisioner, &format!("--leader-election {BRISK} {NO_RETRIES}")).await?;
    let claims = refused(w, 3).await?;
    proxy.judge(|_| Verdict::Refuse(503));
    provisioner.until_metric("leader_election_master_status", &[], 0).await?;
    proxy.judge(|_| Verdict::Pass);
    wait::until("a second term", || provisioner.log().matches("Started").count() == 2).await?;
    get_no_call_once_deleted(w, &provisioner, &claims).await
}

async fn is_made_in_the_next_zone(w: &World, signal: Signal) -> Result<()> {
    let key = w.enable_topology();
    w.node("a", &key, "a").await?;
    w.node("b", &key, "b").await?;
    w.class(json!({"volumeBindingMode": "WaitForFirstConsumer"})).await?;
    let (first, proxy) = w.start_behind_proxy(Provisioner, "").await?;
    if signal == Signal::KILL {
        proxy.judge(crate::keeping::swallow_changes_of_leases);
    }
    w.driver.play::<Create>(vec![Act::fail(Code::ResourceExhausted)]);
    let claim = w.claim("data", on_node(w, "a")).await?;
    claim.until("no node", |claim| claim["metadata"]["annotations"][SELECTED_NODE].is_null()).await?;
    first.signal(signal)?;
    first.exit_code().await?;

    let second = w.start(Provisioner, "").await?;
    w.until_claims_reconciled(&second).await?;
    claim.patch(on_node(w, "b")).await?;
    assert_eq!(zone_of(&w.bound(&claim).await?).await?, "b");
    assert_eq!(w.driver.count::<Create>(), 2);
    Ok(())
}

pub async fn zone_of(volume: &Object) -> Result<String> {
    let terms = &volume.read().await?["spec"]["nodeAffinity"]["required"]["nodeSelectorTerms"];
    Ok(text(&terms[0]["matchExpressions"][0]["values"][0]).into())
}

async fn a_refused_zone_is_forgotten_across_a_restart(w: &mut World) -> Result<()> {
    is_made_in_the_next_zone(w, Signal::TERM).await
}

async fn a_refused_zone_is_forgotten_across_a_crash(w: &mut World) -> Result<()> {
    is_made_in_the_next_zone(w, Signal::KILL).await
}

/// Deletes the claim and its class during the second call, which then succeeds.
async fn goes_during_the_second_call(w: &World, class: &Object, claim: &Object) -> Result<()> {
    let volume = w.future_volume(claim).await?;
    w.driver.call::<Create>(2).await?;
    claim.delete_and_wait().await?;
    class.delete().await?;
    w.driver.release();
    w.driver.call::<Delete>(1).await?;
    nothing_remains(w, &volume).await?;
    assert!(volume.events("UnfinishedVolume").await?.is_empty());
    Ok(())
}

async fn a_volume_is_deleted_if_its_claim_goes_during_a_call_that_follows_an_error(w: &mut World) -> Result<()> {
    let _provisioner = w.start(Provisioner, "--timeout=5m").await?;
    let class = w.class(json!({})).await?;
    w.driver.play::<Create>(vec![Act::fail(Code::Internal), Act::Hold]);
    goes_during_the_second_call(w, &class, &w.claim("data", json!({})).await?).await
}

async fn a_volume_is_deleted_if_its_claim_goes_during_a_call_that_follows_a_crash(w: &mut World) -> Result<()> {
    let class = w.class(json!({})).await?;
    let (claim, _) = crate::journal::crash_in_mid_create(w, json!({})).await?;
    w.driver.play::<Create>(vec![Act::Hold]);
    let _provisioner = w.start(Provisioner, "--timeout=5m").await?;
    goes_during_the_second_call(w, &class, &claim).await
}

async fn refused_entries_give_way_to_a_slow_volume(w: &mut World) -> Result<()> {
    let first = w.start(Provisioner, NO_RETRIES).await?;
    let claims = refused(w, 512).await?;
    w.class(json!({})).await?;
    w.driver.script::<Create>(|request| {
        if request.parameters.is_empty() {
            Act::ServeThenFail(Code::DeadlineExceeded)
        } else {
            Act::fail(Code::ResourceExhausted)
        }
    });
    let slow = w.claim("slow", json!({})).await?;
    let volume = w.future_volume(&slow).await?;
    w.driver.until_holding(1).await?;
    first.until_metric(ACTIVE, &[], 1).await?;
    first.terminate().await?;
    assert_eq!(entries(&w.api.list("Lease").await?).len(), 1);

    slow.delete_and_wait().await?;
    many(claims.len(), async |number| claims[number].purge().await).await?;
    w.driver.release();
    is_kept_as_orphan(w, &w.start(Provisioner, "").await?, &volume).await?;
    assert_eq!(w.driver.storage().folders(), 1);
    Ok(())
}

async fn a_volume_that_is_only_in_memory_is_named_at_shutdown(w: &mut World) -> Result<()> {
    let provisioner = w.start(Provisioner, "--journal=false").await?;
    w.class(json!({})).await?;
    w.driver.script::<Create>(|_| Act::ServeThenFail(Code::DeadlineExceeded));
    let claim = w.claim("data", json!({})).await?;
    claim.event("ProvisioningFailed", "DeadlineExceeded").await?;
    provisioner.terminate().await?;
    let volume = w.future_volume(&claim).await?;
    volume.event("UnfinishedVolume", "the journal lacks its entry").await?;
    assert_eq!(warnings(&provisioner).iter().filter(|line| line.contains(&volume.name)).count(), 1);
    Ok(())
}

async fn a_volume_that_only_had_unclear_errors_is_named_once(w: &mut World) -> Result<()> {
    let provisioner = w.start(Provisioner, QUICK_RETRIES).await?;
    w.class(json!({})).await?;
    for (code, lines) in [(Code::Internal, 1), (Code::Unknown, 1), (Code::OutOfRange, 0)] {
        w.driver.script::<Create>(move |_| Act::fail(code));
        let claim = w.claim(&format!("c{}", code as i32), json!({})).await?;
        let volume = w.future_volume(&claim).await?;
        let uid = claim.uid().await?;
        wait::until("several calls", || w.driver.history(&volume.name).len() >= MARKER_CALLS).await?;
        claim.delete_and_wait().await?;
        until_clear(w).await?;
        let log = provisioner.log();
        assert_eq!(log.lines().filter(|line| line.contains(&volume.name)).count(), lines, "{code}");
        assert_eq!(log.lines().filter(|line| line.contains("Cannot provision") && line.contains(&uid)).count(), 1);
    }
    Ok(())
}

async fn nodes_that_join_cause_no_write_for_refused_claims(w: &mut World) -> Result<()> {
    const CLAIMS: usize = 300;
    let key = w.enable_topology();
    w.node("n0", &key, "n0").await?;
    let provisioner = w.start(Provisioner, "--retry-interval-max=2s").await?;
    refused(w, CLAIMS).await?;
    let writes = || ["create", "update", "delete"].map(|verb| requests(w, verb, "leases"));
    w.driver.call::<Create>(3 * CLAIMS).await?;
    let before = writes();
    for number in 1..4 {
        w.node(&format!("n{number}"), &key, &format!("n{number}")).await?;
        let offers_it =
            |request: &Create| request.accessibility_requirements.as_ref().unwrap().requisite.len() > number;
        let names =
            || w.driver.calls::<Create>().into_iter().filter(offers_it).map(|it| it.name).collect::<HashSet<_>>();
        wait::until("every claim to be offered the node", || names().len() == CLAIMS).await?;
    }
    assert_eq!(writes(), before);
    provisioner.until_metric(ACTIVE, &[], 1).await
}

async fn the_journal_is_active_again_once_leases_can_be_written(w: &mut World) -> Result<()> {
    let (provisioner, proxy) = w.start_behind_proxy(Provisioner, "").await?;
    w.class(json!({})).await?;
    proxy.judge(|line| {
        if line.contains("/leases") && !line.starts_with("GET") { Verdict::Refuse(500) } else { Verdict::Pass }
    });
    w.bound(&w.claim("data", json!({})).await?).await?;
    provisioner.until_metric(ACTIVE, &[], 0).await?;
    provisioner.until_metric("csi_sidecar_journal_unsettled_entries", &[], 0).await?;
    proxy.judge(|_| Verdict::Pass);
    provisioner.until_metric(ACTIVE, &[], 1).await?;
    w.api.until_listed("Lease", "no Lease", <[Value]>::is_empty).await.map(drop)
}
