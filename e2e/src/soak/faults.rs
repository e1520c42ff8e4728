//! What goes wrong during a soak.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use anyhow::Result;
use outrigger_proto::csi;
use tokio::time::sleep;
use tonic::Code;

use super::{Soak, Tally};
use crate::{
    driver::{Act, Call},
    proxy::Proxy,
    roles::Role,
    sidecar::{Launch, Sidecar},
    world::World,
};

const FLAGS: &str = "--timeout=2s --retry-interval-start=100ms --retry-interval-max=2s";
const ELECTION: &str = "--leader-election --leader-election-lease-duration=5s --leader-election-renew-deadline=3s --leader-election-retry-period=1s";
/// Long enough for the standby to take over.
const LONG_ABSENCE: Duration = Duration::from_secs(6);

struct Replica {
    host: &'static str,
    launch: Launch,
    proxy: Proxy,
    /// Or when it is to start again.
    process: Result<Sidecar, Instant>,
}

pub struct Crew {
    replicas: Vec<Replica>,
    /// By process ID, for every process that there has been.
    pub hosts: HashMap<u32, &'static str>,
}

impl Crew {
    pub async fn start(world: &World, elects: bool) -> Result<Self> {
        let mut crew = Self { replicas: Vec::new(), hosts: HashMap::new() };
        for role in Role::ALL {
            for host in if elects { &["a", "b"][..] } else { &["a"] } {
                let proxy = Proxy::start(&world.kubeconfig(role).await?).await?;
                let launch = world.launch(role).await?.path("--kubeconfig", &proxy.kubeconfig).flags(FLAGS);
                let launch = if elects { launch.flags(ELECTION).on_host(host) } else { launch };
                crew.replicas.push(Replica { host, launch, proxy, process: Err(Instant::now()) });
            }
        }
        crew.revive(Instant::now())?;
        Ok(crew)
    }

    /// Starts the replicas that are due. As in a pod, one that ended in start-up is started again.
    fn revive(&mut self, now: Instant) -> Result<Vec<String>> {
        let mut exits = Vec::new();
        for replica in &mut self.replicas {
            if let Some(ended) = replica.process.as_ref().ok().filter(|process| process.status().is_some()) {
                exits.extend(
                    ended
                        .ensure_running()
                        .err()
                        .filter(|_| ended.log().contains("Connected to"))
                        .map(|error| error.to_string()),
                );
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

impl Soak<'_> {
    pub(super) async fn disturb(&self, crew: &mut Crew, progress: &impl Fn(&Tally)) -> Result<()> {
        let (mut random, driver) = (fastrand::Rng::with_seed(self.plan.seed), &self.world.driver);
        while !self.is_over() {
            sleep(Duration::from_millis(random.u64(200..1400))).await;
            let victim = random.usize(..crew.replicas.len());
            let replica = &mut crew.replicas[victim];
            match random.u8(..100) {
                0..4 => {
                    self.world.plane.restart_api_server().await?;
                    // Their watches would back off further at each restart, until no claim was bound any more.
                    self.world.plane.restart_controllers()?;
                    self.tally.lock().api_restarts += 1;
                }
                4..15 => {
                    driver.stop();
                    sleep(Duration::from_millis(random.u64(..500))).await;
                    driver.listen()?;
                }
                15..50 => replica.proxy.cut_connections(),
                _ if replica.process.is_err() => continue,
                50..58 => replica.process = Err(Instant::now() + LONG_ABSENCE),
                _ => replica.process = Err(Instant::now()),
            }
            let exits = crew.revive(Instant::now())?;
            let mut tally = self.tally.lock();
            tally.violations.extend(exits);
            tally.faults += 1;
            progress(&tally);
        }
        driver.release();
        for _ in 0..2 {
            crew.revive(Instant::now() + LONG_ABSENCE)?;
            sleep(Duration::from_secs(1)).await;
        }
        Ok(())
    }

    pub(super) fn spoil_replies(&self) {
        self.spoil::<csi::CreateVolumeRequest>(1, |_| None);
        self.spoil::<csi::ControllerPublishVolumeRequest>(2, |_| None);
        self.spoil::<csi::ControllerUnpublishVolumeRequest>(3, |_| None);
        self.spoil::<csi::ControllerExpandVolumeRequest>(4, |_| None);
        self.spoil::<csi::DeleteVolumeRequest>(5, |request| Some(&request.volume_id));
    }

    /// `deletes` gives the volume that a call would delete.
    fn spoil<R: Call>(&self, stream: u64, deletes: fn(&R) -> Option<&String>) {
        let (mut random, tally) = (fastrand::Rng::with_seed(self.plan.seed ^ stream << 56), self.tally.clone());
        self.world.driver.script(move |request: &R| {
            let mut tally = tally.lock();
            let doomed = deletes(request).filter(|id| tally.wanted.contains(*id));
            tally.violations.extend(doomed.map(|id| format!("{id} was deleted while bound or retained")));
            let in_use = deletes(request).filter(|id| tally.attached.contains(*id));
            tally.violations.extend(in_use.map(|id| format!("{id} was deleted under its attachment")));
            // Creates fare worst, because they are what can leak.
            let act = match random.u8(..if R::PATH.ends_with("/CreateVolume") { 20 } else { 100 }) {
                0..4 => Act::LoseReply,
                4..6 => Act::ServeThenFail(Code::Unavailable),
                6..8 => Act::ServeThenFail(Code::Internal),
                8..14 => Act::Delay(Duration::from_millis(random.u64(..1000))),
                _ => return Act::Serve,
            };
            tally.spoilt_replies += 1;
            act
        });
    }
}
