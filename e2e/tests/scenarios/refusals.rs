//! An error answer is taken for what it is: a gateway's 404, a throttled event, or an admission policy's denial.

use std::{collections::HashSet, ops::Range, time::Instant};

use http::Method;
use outrigger_e2e::proxy::Proxy;

use crate::{fixtures::*, prelude::*};

scenarios! {
    differs: [
        a_404_that_does_not_name_the_attachment_does_not_unpublish_it,
        a_volume_lives_its_life_though_a_gateway_answers_each_request_with_404_once,
        events_throttled_with_retry_after_hold_up_no_work,
        events_throttled_without_retry_after_hold_up_no_work,
        a_denied_pv_is_not_reported_as_a_missing_permission @ Since(30),
        a_denied_attachment_status_is_not_reported_as_a_missing_permission @ Since(30),
        a_denied_claim_status_is_not_reported_as_a_missing_permission @ Since(30),
    ],
}

async fn a_404_that_does_not_name_the_attachment_does_not_unpublish_it(w: &mut World) -> Result<()> {
    w.csi_node(NODE, &[]).await?;
    let (attacher, proxy) = w.start_behind_proxy(Attacher, QUICK_RETRIES).await?;
    let not_found = |details: Value| {
        let status =
            json!({"kind": "Status", "apiVersion": "v1", "status": "Failure", "reason": "NotFound", "code": 404});
        Verdict::Json(404, merged(status, json!({"message": "not found", "details": details})))
    };
    for (name, verdict) in [
        ("plain-text", Verdict::PlainText(404)),
        ("other-json", Verdict::Json(404, json!({"message": "no route"}))),
        ("no-object", not_found(json!({}))),
        ("other-kind", not_found(json!({"name": w.own("other-kind"), "kind": "configmaps"}))),
    ] {
        proxy.judge_once(&["PATCH", "/status"], verdict);
        let volume = w.volume(name, json!({})).await?;
        with_at_most::<Unpublish, _>(w, 0, attached(w, name, &volume)).await?;
        assert!(proxy.seen(&["PATCH", &format!("{}/status", w.own(name))]).len() >= 2);
    }
    with_at_most::<Unpublish, _>(w, 0, w.until_attachments_reconciled(&attacher)).await
}

async fn a_volume_lives_its_life_though_a_gateway_answers_each_request_with_404_once(w: &mut World) -> Result<()> {
    w.class(json!({})).await?;
    w.csi_node(NODE, &[]).await?;
    let mut controllers = Vec::new();
    for role in [Provisioner, Attacher, Resizer] {
        let (proxy, mut refused) = (w.proxy(role).await?, HashSet::new());
        proxy.judge(move |line| {
            let path = line.split('?').next().unwrap().to_owned();
            if refused.insert((path, line.contains("?watch"))) { Verdict::PlainText(404) } else { Verdict::Pass }
        });
        let flags = format!("{QUICK_RETRIES} --leader-election --leader-election-retry-period=1s");
        let flags = format!("{flags} --leader-election-namespace={}", w.name);
        controllers.push((w.start_through(&proxy, role, &flags).await?, proxy));
    }
    let (claim, volume) = with_at_most::<Delete, _>(w, 0, provisioned(w, "data")).await?;
    let attachment = with_at_most::<Unpublish, _>(w, 0, attached(w, "data", &volume)).await?;
    expand(&claim, "2Gi").await?;
    assert_eq!(volume.read().await?["spec"]["capacity"]["storage"], "2Gi");
    assert_eq!((w.driver.count::<Unpublish>(), w.driver.count::<Delete>()), (0, 0));
    attachment.delete_and_wait().await?;
    claim.delete().await?;
    volume.until_gone().await?;
    assert_eq!((w.driver.storage().folders(), w.driver.count::<Delete>()), (0, 1));
    Ok(())
}

/// Starts the controllers that write events, and returns once each has had an event throttled.
async fn with_throttled_events(w: &World, retry_after: Option<u32>) -> Result<[(Sidecar, Proxy); 2]> {
    w.class(json!({})).await?;
    let controllers =
        [w.start_behind_proxy(Provisioner, NO_RETRIES).await?, w.start_behind_proxy(Resizer, NO_RETRIES).await?];
    for (_, proxy) in &controllers {
        proxy.judge(move |line| if line.contains("/events") { Verdict::Throttle(retry_after) } else { Verdict::Pass });
    }
    provision_and_expand(w, "first").await?;
    for (_, proxy) in &controllers {
        proxy.until_seen(&["/events"], 1).await?;
    }
    Ok(controllers)
}

async fn provision_and_expand(w: &World, name: &str) -> Result<()> {
    expand(&provisioned(w, name).await?.0, "2Gi").await
}

/// The pause that the API server asks for lasts beyond the scenario's deadline.
async fn events_throttled_with_retry_after_hold_up_no_work(w: &mut World) -> Result<()> {
    let _controllers = with_throttled_events(w, Some(300)).await?;
    provision_and_expand(w, "second").await
}

/// A 429 without `Retry-After` means a pause of a second. So work goes on until each controller has been seen to write
/// in the middle of such a pause.
async fn events_throttled_without_retry_after_hold_up_no_work(w: &mut World) -> Result<()> {
    const MID_PAUSE: Range<Duration> = Duration::from_millis(300)..Duration::from_millis(900);
    let [(_provisioner, provisioners), (_resizer, resizers)] = with_throttled_events(w, None).await?;
    let wrote_in_a_pause = |proxy: &Proxy, write: &str| {
        let events = proxy.seen(&["/events"]);
        let pause_so_far = |at: Instant| events.iter().rev().find_map(|event| at.checked_duration_since(*event));
        proxy.seen(&[write]).into_iter().filter_map(pause_so_far).any(|pause| MID_PAUSE.contains(&pause))
    };
    let mut count = 0;
    let work = async || {
        count += 1;
        provision_and_expand(w, &format!("c{count}")).await?;
        let both =
            wrote_in_a_pause(&provisioners, "POST /api/v1/persistentvolumes") && wrote_in_a_pause(&resizers, "/status");
        Ok(both.then_some(()))
    };
    wait::find("a write while events pause", work).await
}

/// It quotes RBAC's own sentence.
const DENIAL: &str = r#"User "you" cannot create resource "persistentvolumes" today"#;

/// Denies the sidecars' writes to `resource`. Gives the policy's binding.
async fn deny(w: &World, resource: &str) -> Result<Object> {
    let probe = w.own("probe");
    let resources = [resource, "configmaps"];
    let rule =
        json!({"apiGroups": ["*"], "apiVersions": ["*"], "operations": ["CREATE", "UPDATE"], "resources": resources});
    let is_sidecar = format!("request.userInfo.username.startsWith('system:serviceaccount:{}:')", w.name);
    let expression = format!("!{is_sidecar} && object.metadata.name != '{probe}'");
    let validation = json!({"expression": expression, "reason": "Forbidden", "message": DENIAL});
    let policy = json!({"matchConstraints": {"resourceRules": [rule]}, "validations": [validation]});
    w.api.create("ValidatingAdmissionPolicy", &w.name, json!({"spec": policy})).await?;
    let binding = json!({"spec": {"policyName": w.name, "validationActions": ["Deny"]}});
    let binding = w.api.create("ValidatingAdmissionPolicyBinding", &w.name, binding).await?;

    let (path, probe) = (format!("{}?dryRun=All", w.api.collection("ConfigMap")), json!({"metadata": {"name": probe}}));
    wait::find("the policy", async || Ok(w.api.call(Method::POST, &path, Some(&probe)).await.err())).await?;
    Ok(binding)
}

async fn reports_the_denial(sidecar: &Sidecar) -> Result<()> {
    sidecar.until_logged("denied request").await?;
    assert!(!sidecar.log().contains("lacks a permission"), "a denial was reported as a missing permission");
    assert!(sidecar.metric("csi_sidecar_permission_missing", &[]) < Some(1.));
    Ok(())
}

async fn a_denied_pv_is_not_reported_as_a_missing_permission(w: &mut World) -> Result<()> {
    let binding = deny(w, "persistentvolumes").await?;
    let provisioner = w.start(Provisioner, QUICK_RETRIES).await?;
    w.class(json!({})).await?;
    let claim = w.claim("data", json!({})).await?;
    reports_the_denial(&provisioner).await?;
    binding.delete().await?;
    w.bound(&claim).await.map(drop)
}

async fn a_denied_attachment_status_is_not_reported_as_a_missing_permission(w: &mut World) -> Result<()> {
    let binding = deny(w, "volumeattachments/status").await?;
    w.csi_node(NODE, &[]).await?;
    let attacher = w.start(Attacher, QUICK_RETRIES).await?;
    let attachment = w.attachment("data", &w.volume("data", json!({})).await?, NODE).await?;
    reports_the_denial(&attacher).await?;
    binding.delete().await?;
    attachment.until_field("/status/attached", true).await.map(drop)
}

async fn a_denied_claim_status_is_not_reported_as_a_missing_permission(w: &mut World) -> Result<()> {
    let binding = deny(w, "persistentvolumeclaims/status").await?;
    let resizer = w.start(Resizer, QUICK_RETRIES).await?;
    w.class(json!({})).await?;
    let (claim, _) = w.bound_claim("data", json!({})).await?;
    claim.patch(sized("2Gi")).await?;
    reports_the_denial(&resizer).await?;
    binding.delete().await?;
    claim.until_field(CAPACITY, "2Gi").await.map(drop)
}
