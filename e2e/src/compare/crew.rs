//! The five programs that serve a batch.

use std::time::Duration;

use anyhow::Result;
use futures_util::future::try_join_all;

use super::{backend::Storages, schedule::Make};
use crate::{binaries::Binaries, process::Signal, roles::Role, sidecar::Sidecar, wait, world::World};

pub(super) const ROLES: [Role; 5] =
    [Role::Provisioner, Role::Attacher, Role::Resizer, Role::Snapshotter, Role::SnapshotController];

const FLAGS: &str = "--kube-api-qps=2000 --kube-api-burst=2000 --retry-interval-start=200ms --retry-interval-max=500ms";
/// No call times out by the clock. The driver answers `DeadlineExceeded` where the history says so.
const TIMEOUT: &str = "--timeout=5m";
const GROUPS: &str = "--feature-gates=CSIVolumeGroupSnapshot=true";
/// Slow calls hold their workers, and one history must not hold up another.
const WORKERS: &str = "--worker-threads=100";

/// The programs that play each make's part in a schedule. The reference has upstream's in both.
#[derive(Clone)]
pub struct Makes {
    pub upstream: Binaries,
    pub ours: Binaries,
}

impl Makes {
    pub fn only(binaries: &Binaries) -> Self {
        Self { upstream: binaries.clone(), ours: binaries.clone() }
    }
}

pub(super) struct Crew(Vec<Sidecar>);

impl Crew {
    pub async fn start(world: &World, makes: &Makes, make: Make, expires_orphans: bool) -> Result<Self> {
        let binaries = if make == Make::Ours { &makes.ours } else { &makes.upstream };
        let expires_orphans = expires_orphans && !binaries.are_upstreams()?;
        let start = async |role| {
            let launch = world.launch(role).await?.instead(binaries).flags(FLAGS);
            let launch = match role {
                Role::Provisioner => launch
                    .flags(TIMEOUT)
                    .flags("--extra-create-metadata --strict-topology --immediate-topology=false")
                    .flags(if expires_orphans { "--delete-orphans-after=1s" } else { "" }),
                Role::Attacher => launch.flags(TIMEOUT).flags(WORKERS),
                Role::Resizer => launch.flags(TIMEOUT).flags("--workers=100"),
                Role::Snapshotter => launch.flags(TIMEOUT).flags(WORKERS).flags(GROUPS),
                Role::SnapshotController => launch.flags(GROUPS),
            };
            launch.start().await
        };
        Ok(Self(try_join_all(ROLES.map(start)).await?))
    }

    pub fn ensure_running(&self) -> Result<()> {
        self.0.iter().try_for_each(|sidecar| sidecar.ensure_running())
    }

    /// The driver stops with its sidecars, so its slow calls end. Whoever still listens gets their answers.
    pub async fn stop(self, is_crash: bool, storages: &Storages) -> Result<()> {
        for sidecar in &self.0 {
            sidecar.signal(if is_crash { Signal::KILL } else { Signal::TERM })?;
        }
        storages.values().for_each(|storage| storage.lock().doubts.sidecars_stop(is_crash));
        let have_ended = async || {
            tokio::time::sleep(Duration::from_millis(100)).await;
            storages.values().for_each(|storage| storage.lock().end_slow_calls());
            Ok(self.0.iter().all(|sidecar| sidecar.status().is_some()).then_some(()))
        };
        wait::find("the sidecars to stop", have_ended).await
    }
}
