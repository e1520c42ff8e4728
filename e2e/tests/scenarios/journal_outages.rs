//! A journal that is refused, failing or full never stops provisioning, and a passing fault does not turn it off.

use outrigger_e2e::proxy::Proxy;

use crate::{
    journal::{ACTIVE, entries, nothing_remains},
    prelude::*,
};

scenarios! {
    differs: [
        provisioning_works_without_permission_on_leases,
        provisioning_works_when_the_journal_fails_or_is_off,
        the_journal_stays_bounded_while_the_driver_fails_thousands @ Heavy,
        a_transient_401_or_403_does_not_turn_the_journal_off,
        a_starting_api_server_does_not_turn_the_journal_off,
        a_long_api_server_outage_does_not_turn_the_journal_off,
        a_server_that_is_never_ready_does_not_stop_provisioning,
        a_released_pv_is_deleted_while_lease_writes_fail,
    ],
}

async fn provisioning_works_without_permission_on_leases(w: &mut World) -> Result<()> {
    w.restrict(Provisioner, |resource, _| resource == "leases").await?;
    let provisioner = w.start(Provisioner, "").await?;
    w.class(json!({})).await?;
    let claim = w.claim("data", json!({})).await?;
    let volume = w.bound(&claim).await?;
    claim.delete().await?;
    nothing_remains(w, &volume).await?;
    provisioner.until_metric(ACTIVE, &[], 0).await?;
    let log = provisioner.log();
    let warnings: Vec<_> = log.lines().filter(|line| line.starts_with('W')).collect();
    assert!(warnings.len() == 1 && warnings[0].contains("the journal is off"), "{warnings:?}");

    w.grant(Provisioner, "leases.coordination.k8s.io", "get list watch create update delete").await?;
    provisioner.until_metric(ACTIVE, &[], 1).await
}

async fn provisioning_works_when_the_journal_fails_or_is_off(w: &mut World) -> Result<()> {
    w.class(json!({})).await?;
    let (failing, proxy) = w.start_behind_proxy(Provisioner, "").await?;
    proxy.judge(|line| {
        if line.contains("/leases") && !line.starts_with("GET") { Verdict::Refuse(500) } else { Verdict::Pass }
    });
    w.bound(&w.claim("a", json!({})).await?).await?;
    failing.until_metric(ACTIVE, &[], 0).await?;
    failing.kill();

    let lists = requests(w, "list", "leases");
    let off = w.start(Provisioner, "--journal=false").await?;
    w.bound(&w.claim("b", json!({})).await?).await?;
    off.until_metric(ACTIVE, &[], 0).await?;
    assert_eq!((requests(w, "list", "leases"), requests(w, "create", "leases")), (lists, 0));
    Ok(())
}

async fn the_journal_stays_bounded_while_the_driver_fails_thousands(w: &mut World) -> Result<()> {
    let provisioner = w.start(Provisioner, "--retry-interval-start=1m").await?;
    w.driver.script(
        |request: &Create| if request.parameters.is_empty() { Act::Serve } else { Act::fail(Code::Unavailable) },
    );
    w.class(json!({})).await?;
    let broken = w.named_class("broken", json!({"parameters": {"wrong": "yes"}})).await?;
    let doomed = json!({"metadata": {"annotations": {"volume.kubernetes.io/storage-provisioner": w.driver_name()}}, "spec": {"storageClassName": broken.name}});
    let claims = many(2000, async |number| w.claim(&format!("c{number}"), doomed.clone()).await).await?;
    let names =
        || w.driver.calls::<Create>().into_iter().map(|request| request.name).collect::<std::collections::HashSet<_>>();
    wait::until("a call for each claim", || names().len() == claims.len()).await?;
    many(claims.len(), async |number| claims[number].purge().await).await?;
    provisioner.until_logged("The journal is full").await?;
    assert_eq!(entries(&w.api.list("Lease").await?).len(), 512);

    // Another namespace is still protected, and this one is still served.
    let other = w.api.within(&w.api.create("Namespace", "other", json!({})).await?.name);
    let spec = w.claim("good", json!({})).await?.read().await?["spec"].take();
    w.bound(&w.api.object("PersistentVolumeClaim", "good")).await?;
    other
        .create(
            "PersistentVolumeClaim",
            "c",
            json!({"spec": merged(spec, json!({"volumeName": null, "storageClassName": broken.name}))}),
        )
        .await?;
    w.api.until_listed("Lease", "the other namespace's entry", |leases| entries(leases).len() == 513).await.map(drop)
}

/// As from one API server of several, which has just restarted.
async fn a_transient_401_or_403_does_not_turn_the_journal_off(w: &mut World) -> Result<()> {
    let (_provisioner, proxy) = w.start_behind_proxy(Provisioner, "").await?;
    w.class(json!({})).await?;
    w.bound(&w.claim("first", json!({})).await?).await?;
    w.api.until_listed("Lease", "an empty journal", <[Value]>::is_empty).await?;
    let mut refusals = [403, 403, 401].into_iter();
    proxy.judge(move |line| {
        let is_write = line.starts_with("POST") && line.contains("/leases");
        is_write.then(|| refusals.next()).flatten().map_or(Verdict::Pass, Verdict::Refuse)
    });
    w.driver.play::<Create>(vec![Act::Hold]);
    w.claim("second", json!({})).await?;
    w.driver.call::<Create>(2).await?;
    assert_eq!(entries(&w.api.list("Lease").await?).len(), 1);
    Ok(())
}

/// The provisioner has never been allowed the request that is refused: its first list, or its first write.
async fn a_starting_api_server_does_not_turn_the_journal_off(w: &mut World) -> Result<()> {
    w.class(json!({})).await?;
    for (number, (method, code)) in [("GET", 403), ("POST", 403), ("POST", 401)].into_iter().enumerate() {
        let proxy = Proxy::start(&w.kubeconfig(Provisioner).await?).await?;
        let mut unready = 0..4;
        proxy.judge(move |line| {
            let is_refused = match line {
                "GET /readyz" => unready.next().is_some(),
                _ if line.ends_with("persistentvolumes?limit=1") => (1..4).contains(&unready.start),
                _ => !unready.is_empty() && line.starts_with(method) && line.contains("/leases"),
            };
            if is_refused { Verdict::Refuse(code) } else { Verdict::Pass }
        });
        w.driver.play::<Create>(vec![Act::Hold]);
        let claim = w.claim(&format!("c{number}"), json!({})).await?;
        let provisioner = w.launch(Provisioner).await?.path("--kubeconfig", &proxy.kubeconfig).spawn()?;
        w.driver.call::<Create>(number + 1).await?;
        assert_eq!(entries(&w.api.list("Lease").await?).len(), 1, "{method} {code}");
        assert!(!provisioner.log().lines().any(|line| line.starts_with('W')), "{}", provisioner.log());
        w.driver.release();
        w.bound(&claim).await?;
        w.api.until_listed("Lease", "an empty journal", <[Value]>::is_empty).await?;
    }
    Ok(())
}

/// A volume made meanwhile could have neither an entry nor a PV.
async fn a_long_api_server_outage_does_not_turn_the_journal_off(w: &mut World) -> Result<()> {
    let (_provisioner, proxy) = w.start_behind_proxy(Provisioner, "").await?;
    w.class(json!({})).await?;
    w.bound(&w.claim("first", json!({})).await?).await?;
    w.api.until_listed("Lease", "an empty journal", <[Value]>::is_empty).await?;
    proxy.judge(|_| Verdict::Refuse(503));
    w.driver.play::<Create>(vec![Act::Hold]);
    w.claim("second", json!({})).await?;
    let calls = || w.driver.calls::<Create>().len();
    wait::until("the journal's patience to be overrun", || proxy.seen(&["/readyz"]).len() >= 3 || calls() > 1).await?;
    assert_eq!(calls(), 1);
    proxy.judge(|_| Verdict::Pass);
    w.driver.call::<Create>(2).await?;
    assert_eq!(entries(&w.api.list("Lease").await?).len(), 1);
    Ok(())
}

async fn a_server_that_is_never_ready_does_not_stop_provisioning(w: &mut World) -> Result<()> {
    let proxy = Proxy::start(&w.kubeconfig(Provisioner).await?).await?;
    w.class(json!({})).await?;
    for method in ["GET", "POST"] {
        proxy.judge(move |line| {
            let fails = line == "GET /readyz" || line.starts_with(method) && line.contains("/leases");
            if fails { Verdict::Refuse(500) } else { Verdict::Pass }
        });
        let provisioner = w.launch(Provisioner).await?.path("--kubeconfig", &proxy.kubeconfig).spawn()?;
        w.bound(&w.claim(&method.to_lowercase(), json!({})).await?).await?;
        provisioner.until_metric(ACTIVE, &[], 0).await?;
    }
    Ok(())
}

/// The claim's entry is stored, and can then never be cleared.
async fn a_released_pv_is_deleted_while_lease_writes_fail(w: &mut World) -> Result<()> {
    let (_provisioner, proxy) = w.start_behind_proxy(Provisioner, NO_RETRIES).await?;
    w.class(json!({})).await?;
    w.driver.play::<Create>(vec![Act::Hold]);
    let claim = w.claim("data", json!({})).await?;
    w.driver.call::<Create>(1).await?;
    let stored = w.api.list("Lease").await?;
    proxy.judge(|line| {
        if line.contains("/leases") && !line.starts_with("GET") { Verdict::Refuse(500) } else { Verdict::Pass }
    });
    w.driver.release();
    let volume = w.bound(&claim).await?;
    claim.delete().await?;
    volume.until_gone().await?;
    assert_eq!(w.api.list("Lease").await?, stored);
    assert_eq!(w.driver.storage().folders(), 0);
    Ok(())
}
