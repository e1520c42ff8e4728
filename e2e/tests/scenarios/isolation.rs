//! The API server throttles one resource, or does not answer for it, and the work that does not need it goes on.

use outrigger_e2e::proxy::Proxy;

use crate::{fixtures::*, prelude::*};

scenarios! {
    differs: [
        throttled_secrets_hold_up_only_the_claims_that_need_one,
        secrets_that_hang_take_only_their_share_of_the_requests,
        throttled_secrets_do_not_keep_the_attachers_workers,
        secrets_that_hang_do_not_keep_the_attachers_workers,
        throttled_writes_to_pvs_do_not_keep_the_attachers_workers,
        a_list_that_hangs_does_not_keep_the_workers_that_wait_for_it,
        throttled_lists_of_leases_hold_up_neither_the_election_nor_the_claims,
    ],
}

const HELD_UP: &str = "holds up one resource";
/// It lasts beyond a scenario's deadline.
const LONG_PAUSE: Option<u32> = Some(300);

fn judge_secrets(proxy: &Proxy, verdict: fn() -> Verdict) {
    proxy.judge(move |line| if line.contains("/secrets/") { verdict() } else { Verdict::Pass });
}

fn heal(proxy: &Proxy) {
    proxy.judge(|_| Verdict::Pass);
    proxy.release();
}

async fn warns_once_of(sidecar: &Sidecar, resource: &str, cause: &str) -> Result<()> {
    let is_warning = |line: &String| line.contains(HELD_UP) && line.contains(&format!("resource={resource:?}"));
    wait::until("the warning", || warnings(sidecar).iter().any(is_warning)).await?;
    let said: Vec<_> = warnings(sidecar).into_iter().filter(is_warning).collect();
    assert!(said.len() == 1 && said[0].contains(cause), "{said:?}");
    Ok(())
}

async fn claims_with_a_secret(w: &World, count: usize) -> Result<Vec<Object>> {
    w.secret("login", "one").await?;
    w.class(json!({})).await?;
    let parameters = secret_parameters(w, "provisioner-secret", "login");
    let class = w.named_class("secret", json!({"parameters": parameters})).await?;
    let special = json!({"spec": {"storageClassName": class.name}});
    many(count, async |number| w.claim(&format!("c{number}"), special.clone()).await).await
}

async fn throttled_secrets_hold_up_only_the_claims_that_need_one(w: &mut World) -> Result<()> {
    let (provisioner, proxy) = w.start_behind_proxy(Provisioner, NO_RETRIES).await?;
    judge_secrets(&proxy, || Verdict::Throttle(LONG_PAUSE));
    claims_with_a_secret(w, 20).await?;
    warns_once_of(&provisioner, "secrets", "429").await?;
    let (claim, volume) = provisioned(w, "plain").await?;
    claim.delete().await?;
    volume.until_gone().await?;
    assert!(proxy.seen(&["/secrets/"]).len() <= 16, "the pause was not obeyed");
    warns_once_of(&provisioner, "secrets", "429").await
}

async fn secrets_that_hang_take_only_their_share_of_the_requests(w: &mut World) -> Result<()> {
    let (provisioner, proxy) = w.start_behind_proxy(Provisioner, NO_RETRIES).await?;
    judge_secrets(&proxy, || Verdict::HoldRequest);
    let claims = claims_with_a_secret(w, 40).await?;
    warns_once_of(&provisioner, "secrets", "no answer").await?;
    provisioned(w, "plain").await?;
    assert_eq!(proxy.seen(&["/secrets/"]).len(), 16);
    heal(&proxy);
    many(claims.len(), async |number| w.bound(&claims[number]).await).await.map(drop)
}

/// Three times as many as the attacher has workers.
async fn attachments_of(w: &World, special: Value) -> Result<Vec<Object>> {
    w.csi_node(NODE, &[]).await?;
    let attach = async |number| {
        let name = format!("stuck{number}");
        w.attachment(&name, &w.volume(&name, special.clone()).await?, NODE).await
    };
    many(30, attach).await
}

/// No back-off ends within the scenario, so only the recovery can bring back the attachments that gave way.
async fn the_attacher_works_around_secrets(w: &World, verdict: fn() -> Verdict) -> Result<()> {
    w.secret("login", "one").await?;
    let secret = json!({"name": "login", "namespace": w.name});
    let stuck = attachments_of(w, json!({"spec": {"csi": {"controllerPublishSecretRef": secret}}})).await?;
    let proxy = w.proxy(Attacher).await?;
    judge_secrets(&proxy, verdict);
    let _attacher = w.start_through(&proxy, Attacher, NO_RETRIES).await?;
    proxy.until_seen(&["/secrets/"], 1).await?;
    attached(w, "plain", &w.volume("plain", json!({})).await?).await?;
    heal(&proxy);
    many(stuck.len(), async |number| stuck[number].until_field("/status/attached", true).await).await?;
    assert_eq!(w.driver.count::<Publish>(), stuck.len() + 1);
    Ok(())
}

async fn throttled_secrets_do_not_keep_the_attachers_workers(w: &mut World) -> Result<()> {
    the_attacher_works_around_secrets(w, || Verdict::Throttle(Some(2))).await
}

async fn secrets_that_hang_do_not_keep_the_attachers_workers(w: &mut World) -> Result<()> {
    the_attacher_works_around_secrets(w, || Verdict::HoldRequest).await
}

async fn throttled_writes_to_pvs_do_not_keep_the_attachers_workers(w: &mut World) -> Result<()> {
    attachments_of(w, json!({})).await?;
    let proxy = w.proxy(Attacher).await?;
    let is_write = |line: &str| line.starts_with("PATCH /api/v1/persistentvolumes/");
    proxy.judge(move |line| if is_write(line) { Verdict::Throttle(LONG_PAUSE) } else { Verdict::Pass });
    let attacher = w.start_through(&proxy, Attacher, NO_RETRIES).await?;
    warns_once_of(&attacher, "persistentvolumes", "429").await?;
    let csi = json!({"driver": w.driver_name(), "volumeHandle": "id-stuck0"});
    let source = json!({"inlineVolumeSpec": {"accessModes": ["ReadWriteOnce"], "csi": csi}});
    w.attachment_of("inline", source, NODE).await?.until_field("/status/attached", true).await.map(drop)
}

async fn a_list_that_hangs_does_not_keep_the_workers_that_wait_for_it(w: &mut World) -> Result<()> {
    let release = async |number| {
        let (claim, volume) = w.bound_claim(&format!("v{number}"), deletable(w)).await?;
        claim.delete().await?;
        volume.until_field("/status/phase", "Released").await.map(|_| volume)
    };
    let released = many(6, release).await?;
    let proxy = w.proxy(Provisioner).await?;
    proxy.judge(|line| if is_list(line, "volumeattachments") { Verdict::HoldRequest } else { Verdict::Pass });
    let provisioner = w.start_through(&proxy, Provisioner, &format!("{NO_RETRIES} --worker-threads=2")).await?;
    proxy.until_holding(1).await?;

    // Taking the finalizer off a retained PV is work of the same queue.
    let retained = w.volume("retained", merged(deletable(w), reclaim("Retain"))).await?;
    retained.until("the finalizer to go", |volume| !holds(volume, PROVISIONER_FINALIZER)).await?;
    assert!(!provisioner.log().contains("Cannot watch"), "the workers waited until the list had failed");
    assert_eq!(w.driver.count::<Delete>(), 0);
    heal(&proxy);
    many(released.len(), async |number| released[number].until_gone().await).await.map(drop)
}

/// The API server answers so while it cannot fill its cache, as when one Lease anywhere does not decode.
async fn throttled_lists_of_leases_hold_up_neither_the_election_nor_the_claims(w: &mut World) -> Result<()> {
    let proxy = w.proxy(Provisioner).await?;
    let is_selection = |line: &str| line.contains("/leases?") && line.contains("Selector=");
    proxy.judge(move |line| if is_selection(line) { Verdict::Throttle(LONG_PAUSE) } else { Verdict::Pass });
    let provisioner = w.start_through(&proxy, Provisioner, &format!("{NO_RETRIES} --leader-election")).await?;
    w.class(json!({})).await?;
    let (claim, volume) = provisioned(w, "data").await?;
    claim.delete().await?;
    volume.until_gone().await?;
    assert!(warnings(&provisioner).iter().any(|line| line.contains("lists of leases") && line.contains("429")));
    Ok(())
}
