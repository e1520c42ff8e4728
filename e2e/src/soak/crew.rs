//! The replicas of the controllers, which are started again whenever they end.

use std::{collections::HashMap, time::Instant};

use anyhow::Result;

use super::books::UPSTREAMS_FS_TYPE;
use crate::{
    driver::Driver,
    proxy::Proxy,
    roles::Role,
    sidecar::{Launch, Sidecar},
    world::World,
};

const FLAGS: &str = "--retry-interval-start=100ms --retry-interval-max=2s";
const ELECTION: &str = "--leader-election --leader-election-lease-duration=5s --leader-election-renew-deadline=3s --leader-election-retry-period=1s";
/// Under its default cap, upstream's provisioner can be so late with a PV that it writes one which a person has removed.
const NO_REQUEST_CAP: &str = "--kube-api-qps=1000 --kube-api-burst=1000";
/// The host of upstream's replicas.
pub const UPSTREAM: &str = "upstream";

pub struct Replica {
    pub role: Role,
    pub host: &'static str,
    launch: Launch,
    pub proxy: Proxy,
    /// Or when it is to start again.
    pub process: Result<Sidecar, Instant>,
}

#[derive(Default)]
pub struct Crew {
    pub replicas: Vec<Replica>,
    /// By process ID, for every process that there has been.
    pub hosts: HashMap<u32, &'static str>,
}

impl Crew {
    /// Adds a replica of each controller, which the next [`Self::revive`] starts.
    pub async fn add(&mut self, world: &World, host: &'static str, elects: bool) -> Result<()> {
        // Upstream's programs for snapshots leak where ours do not, which the books could not tell apart.
        let for_snapshots = Role::SNAPSHOTS.into_iter().filter(|_| host != UPSTREAM);
        for role in Role::ALL.into_iter().chain(for_snapshots) {
            let proxy = Proxy::start(&world.kubeconfig(role).await?).await?;
            let mut launch = world.launch(role).await?.path("--kubeconfig", &proxy.kubeconfig).flags(FLAGS);
            if !matches!(role, Role::SnapshotController) {
                launch = launch.flags("--timeout=2s");
            }
            let is_provisioner = matches!(role, Role::Provisioner);
            if is_provisioner {
                launch = launch.flags("--extra-create-metadata");
            }
            if elects {
                launch = launch.flags(ELECTION).on_host(host);
            }
            if let Some(upstreams) = world.binaries.upstreams().filter(|_| host == UPSTREAM) {
                launch = launch.instead(&upstreams).flags(NO_REQUEST_CAP);
                if is_provisioner {
                    launch = launch.flags(&format!("--default-fstype={UPSTREAMS_FS_TYPE}"));
                }
            }
            self.replicas.push(Replica { role, host, launch, proxy, process: Err(Instant::now()) });
        }
        Ok(())
    }

    pub fn is_upstreams(&self, process: u32) -> bool {
        self.hosts.get(&process) == Some(&UPSTREAM)
    }

    /// How many calls for a volume upstream's replicas have made.
    pub fn upstream_calls(&self, driver: &Driver) -> usize {
        driver
            .callers()
            .iter()
            .filter(|(path, _, caller)| path.ends_with("Volume") && self.is_upstreams(*caller))
            .count()
    }

    /// Starts the replicas that are due, and says which of ours have ended by themselves after their start-up.
    pub fn revive(&mut self, now: Instant) -> Result<Vec<String>> {
        let mut exits = Vec::new();
        for replica in &mut self.replicas {
            if let Some(ended) = replica.process.as_ref().ok().filter(|process| process.status().is_some()) {
                // Upstream's end whenever they lose the driver or the Lease.
                if replica.host != UPSTREAM && ["Connected to", "Started"].iter().any(|sign| ended.log().contains(sign))
                {
                    exits.extend(ended.ensure_running().err().map(|error| error.to_string()));
                }
                replica.process = Err(now);
            }
            if replica.process.as_ref().is_err_and(|due| *due <= now) {
                let process = replica.launch.spawn()?;
                self.hosts.insert(process.id(), replica.host);
                replica.process = Ok(process);
            }
        }
        Ok(exits)
    }
}
