//! A healthy cluster logs no warning, and a lasting one is not repeated.

use outrigger_proto::csi::{ControllerGetCapabilitiesRequest, ProbeRequest};

use crate::{fixtures::*, prelude::*};

scenarios! {
    differs: [
        a_driver_that_starts_last_and_restarts_causes_no_warning,
        a_driver_that_stays_unusable_is_warned_of_once,
        a_driver_that_stays_unready_is_logged_once,
        a_health_check_that_keeps_failing_is_warned_of_once_for_each_outage,
        a_lease_that_cannot_be_renewed_is_warned_of_once,
        a_kubeconfig_that_cannot_be_read_again_is_warned_of_once,
        each_warning_of_the_api_server_is_logged_once @ Since(30),
    ],
}

fn warnings_with(sidecar: &Sidecar, part: &str) -> usize {
    warnings(sidecar).iter().filter(|line| line.contains(part)).count()
}

async fn a_driver_that_starts_last_and_restarts_causes_no_warning(w: &mut World) -> Result<()> {
    let launch = w.launch(Provisioner).await?;
    w.class(json!({})).await?;
    w.driver.stop();
    let sidecars = [launch.spawn()?, w.program("livenessprobe").spawn()?];
    for sidecar in &sidecars {
        sidecar.until_logged("Still connecting").await?;
    }
    w.driver.listen()?;
    provisioned(w, "before").await?;
    w.driver.listen()?;
    sidecars[0].until_logged("Connected to the CSI driver again").await?;
    provisioned(w, "after").await?;
    assert_eq!(sidecars.iter().flat_map(warnings).collect::<Vec<_>>(), [""; 0]);
    Ok(())
}

async fn a_driver_that_stays_unusable_is_warned_of_once(w: &mut World) -> Result<()> {
    w.driver.script::<ControllerGetCapabilitiesRequest>(|_| Act::fail(Code::Unavailable));
    let attacher = w.launch(Attacher).await?.spawn()?;
    w.driver.call::<ControllerGetCapabilitiesRequest>(4).await?;
    w.driver.release();
    attacher.until_status("/readyz", 200).await?;
    assert_eq!(warnings_with(&attacher, "not usable yet"), 1);
    Ok(())
}

async fn a_driver_that_stays_unready_is_logged_once(w: &mut World) -> Result<()> {
    w.driver.script(|_| Act::<ProbeRequest>::Alter(|reply| reply.ready = Some(false)));
    let attacher = w.launch(Attacher).await?.spawn()?;
    w.driver.call::<ProbeRequest>(4).await?;
    assert_eq!(attacher.log().matches("The CSI driver is not ready").count(), 1);
    Ok(())
}

async fn a_health_check_that_keeps_failing_is_warned_of_once_for_each_outage(w: &mut World) -> Result<()> {
    let probe = w.program("livenessprobe").flags("--probe-timeout=30s").spawn()?;
    for outage in 1..=2 {
        probe.until_status("/healthz", 200).await?;
        w.driver.script::<ProbeRequest>(|_| Act::fail(Code::Internal));
        for _ in 0..3 {
            assert_eq!(probe.get("/healthz")?.0, 500);
        }
        assert_eq!(warnings_with(&probe, "The health check failed"), outage);
        w.driver.release();
    }
    Ok(())
}

async fn a_lease_that_cannot_be_renewed_is_warned_of_once(w: &mut World) -> Result<()> {
    let flags = "--leader-election --leader-election-retry-period=200ms";
    let (attacher, proxy) = w.start_behind_proxy(Attacher, flags).await?;
    attacher.until_metric("leader_election_master_status", &[], 1).await?;
    proxy.judge(|line| if line.contains("/leases/") { Verdict::Refuse(500) } else { Verdict::Pass });
    let reads = proxy.seen(&["GET", "/leases/"]).len();
    proxy.until_seen(&["GET", "/leases/"], reads + 4).await?;
    assert_eq!(warnings_with(&attacher, "Cannot renew the Lease"), 1);
    Ok(())
}

async fn a_kubeconfig_that_cannot_be_read_again_is_warned_of_once(w: &mut World) -> Result<()> {
    let flags = "--leader-election --leader-election-retry-period=200ms";
    let (attacher, proxy) = w.start_behind_proxy(Attacher, flags).await?;
    attacher.until_metric("leader_election_master_status", &[], 1).await?;
    std::fs::remove_file(&proxy.kubeconfig)?;
    // Each request that is refused loads the configuration again before it is repeated.
    proxy.judge(|line| if line.contains("/leases/") { Verdict::Refuse(401) } else { Verdict::Pass });
    let requests = proxy.seen(&["/leases/"]).len();
    proxy.until_seen(&["/leases/"], requests + 8).await?;
    assert_eq!(warnings_with(&attacher, "so the last one is kept"), 1);
    Ok(())
}

async fn each_warning_of_the_api_server_is_logged_once(w: &mut World) -> Result<()> {
    const ADVICE: [&str; 2] = ["volumes need an owner", "volumes need a cost centre"];
    let rule =
        json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["persistentvolumes"]});
    let expression = format!("!request.userInfo.username.startsWith('system:serviceaccount:{}:')", w.name);
    let validations = ADVICE.map(|message| json!({"expression": expression, "message": message}));
    let policy = json!({"matchConstraints": {"resourceRules": [rule]}, "validations": validations});
    w.api.create("ValidatingAdmissionPolicy", &w.name, json!({"spec": policy})).await?;
    let binding = json!({"spec": {"policyName": w.name, "validationActions": ["Warn"]}});
    let binding = w.api.create("ValidatingAdmissionPolicyBinding", &w.name, binding).await?;

    let provisioner = w.start(Provisioner, NO_RETRIES).await?;
    w.class(json!({})).await?;
    let mut number = 0;
    let is_in_force = async || {
        number += 1;
        provisioned(w, &format!("early{number}")).await?;
        Ok(provisioner.log().contains(ADVICE[0]).then_some(()))
    };
    wait::find("the policy's warning", is_in_force).await?;
    many(3, async |number| provisioned(w, &format!("late{number}")).await).await?;
    assert_eq!(ADVICE.map(|advice| warnings_with(&provisioner, advice)), [1, 1]);
    binding.delete().await
}
