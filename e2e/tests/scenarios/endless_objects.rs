//! An answer from the API server never ends. The controller gives up at a stated limit, says so, and tries again.

use outrigger_e2e::{proxy::Proxy, roles::Role};

use crate::{fixtures::*, prelude::*};

scenarios! {
    differs: [
        every_controller_survives_a_watch_event_that_never_ends,
        every_controller_survives_a_list_item_that_never_ends,
        every_controller_survives_an_answer_to_a_write_that_never_ends,
        every_controller_survives_an_error_that_never_ends,
    ],
}

/// Well above the limit on one object, and well below what the proxy sends.
const MOST_MEBIBYTES: f64 = 256.;

/// Starts a controller, and answers its first request that `is_chosen` with an object that never ends.
async fn start(w: &World, role: Role, code: u16, is_chosen: fn(&str) -> bool) -> Result<(Sidecar, Proxy)> {
    let (proxy, mut verdict) = (w.proxy(role).await?, Some(Verdict::Endless(code)));
    proxy.judge(move |line| verdict.take_if(|_| is_chosen(line)).unwrap_or(Verdict::Pass));
    Ok((w.start_through(&proxy, role, QUICK_RETRIES).await?, proxy))
}

async fn every_controller_survives(w: &World, code: u16, is_chosen: fn(&str) -> bool) -> Result<()> {
    w.class(json!({})).await?;
    w.csi_node(NODE, &[]).await?;
    let mut controllers = Vec::new();
    for role in [Provisioner, Attacher, Resizer] {
        controllers.push(start(w, role, code, is_chosen).await?);
    }
    let is_bloated = || controllers.iter().any(|(sidecar, _)| sidecar.mebibytes("VmHWM").unwrap() > MOST_MEBIBYTES);
    let work = async {
        let (claim, volume) = provisioned(w, "data").await?;
        attached(w, "data", &volume).await?;
        expand(&claim, "2Gi").await?;
        for (sidecar, _) in &controllers {
            sidecar.until_logged("larger than 32 MiB").await?;
        }
        anyhow::Ok(())
    };
    tokio::select! {
        worked = work => worked?,
        Ok(()) = wait::until("too much memory", is_bloated) => {}
    }
    assert!(!is_bloated(), "a controller took more than {MOST_MEBIBYTES} MiB");
    Ok(())
}

fn writes_storage(line: &str) -> bool {
    line.starts_with("POST /api/v1/persistentvolumes") || line.starts_with("PATCH") && line.contains("/status")
}

async fn every_controller_survives_a_watch_event_that_never_ends(w: &mut World) -> Result<()> {
    every_controller_survives(w, 200, |line| line.contains("/persistentvolumes?watch")).await
}

async fn every_controller_survives_a_list_item_that_never_ends(w: &mut World) -> Result<()> {
    every_controller_survives(w, 200, |line| is_list(line, "persistentvolumes")).await
}

async fn every_controller_survives_an_answer_to_a_write_that_never_ends(w: &mut World) -> Result<()> {
    every_controller_survives(w, 200, writes_storage).await
}

async fn every_controller_survives_an_error_that_never_ends(w: &mut World) -> Result<()> {
    every_controller_survives(w, 500, writes_storage).await
}
