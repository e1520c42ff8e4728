//! Starts, stops and crashes the real controllers.

use std::collections::BTreeMap;

use futures_util::{FutureExt, future::LocalBoxFuture};
use outrigger_common::{
    cluster::api::mock::API_SERVER,
    driver::in_memory::DRIVER,
    process::{self, Fatal, Shutdown},
};
use tokio::task::AbortHandle;

use crate::{
    api::Kind,
    network::Link,
    world::{Observation, Shared, World},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Program {
    Provisioner,
    Attacher,
    Resizer,
    Snapshotter,
    SnapshotController,
}

/// One run of a program, and how much it can know. Each number is a position in the store's log.
pub struct Process {
    pub link: Link,
    /// Where the latest reply to it was made. If a read is the last thing before a call, the call rests on that moment.
    pub last_read: usize,
    pub started_at: usize,
    /// For each kind, where its first list was made, and how far its lists and watches have come since.
    pub first_listed: BTreeMap<Kind, usize>,
    pub seen: BTreeMap<Kind, usize>,
    shutdown: Shutdown,
    task: AbortHandle,
}

impl Program {
    fn run(self, flags: &[String], shutdown: Shutdown) -> LocalBoxFuture<'static, Result<(), Fatal>> {
        macro_rules! run {
            ($library:ident) => {{
                let read = process::read_arguments(&$library::PROGRAM, flags, $library::Options::read);
                $library::run(read.unwrap().options, shutdown).boxed_local()
            }};
        }
        match self {
            Self::Provisioner => run!(csi_provisioner),
            Self::Attacher => run!(csi_attacher),
            Self::Resizer => run!(csi_resizer),
            Self::Snapshotter => run!(csi_snapshotter),
            Self::SnapshotController => run!(snapshot_controller),
        }
    }
}

/// Starts each deployed program that is not running, as the kubelet would.
pub fn start_missing(shared: &Shared) {
    let world = &mut *shared.lock();
    let missing = world.deployed.iter().filter(|(program, _)| !world.processes.contains_key(program));
    let missing: Vec<_> = missing.map(|(program, flags)| (*program, flags.clone())).collect();
    for (program, flags) in missing {
        let link = world.network.link(program);
        let shutdown = Shutdown::new();
        let run = program.run(&flags, shutdown.clone());
        let run = API_SERVER.scope(link.api_server(shared), DRIVER.scope(link.driver(shared), run));
        let shared = shared.clone();
        let task = tokio::task::spawn_local(async move {
            let outcome = run.await;
            shared.lock().note_exit(program, outcome);
        });
        let process = Process {
            link,
            last_read: world.store.position(),
            started_at: world.store.position(),
            first_listed: BTreeMap::new(),
            seen: BTreeMap::new(),
            shutdown,
            task: task.abort_handle(),
        };
        world.processes.insert(program, process);
        world.tell(|| format!("{program:?} STARTS"));
        world.observe(program, Observation::Started);
    }
}

impl World {
    /// Has the program run from now on. Its back-off is short, and its paths lead nowhere.
    pub fn deploy(&mut self, program: Program, flags: &[&str]) {
        let mut all = vec!["--retry-interval-max=8s", "--kubeconfig=/dev/null/none", "--leader-election-namespace=ns"];
        if program != Program::SnapshotController {
            all.push("--csi-address=/dev/null/none");
        }
        self.deployed.insert(program, all.iter().chain(flags).map(ToString::to_string).collect());
    }

    /// Drops the program's main task. What it has sent may still be served, and nothing else leaves it.
    pub fn crash(&mut self, program: Program) {
        let Some(process) = self.processes.get(&program) else { return };
        process.task.abort();
        self.tell(|| format!("{program:?} CRASHES"));
        self.disconnect(program);
        self.processes.remove(&program);
        self.observe(program, Observation::Crashed);
    }

    /// Sends the program the signal to stop. It goes on being served until it exits.
    pub fn stop(&mut self, program: Program) {
        let Some(process) = self.processes.get(&program) else { return };
        process.shutdown.cancel();
        self.tell(|| format!("{program:?} IS TOLD TO STOP"));
    }

    /// Whether every deployed program is running, and none has been told to stop.
    pub fn is_fully_up(&self) -> bool {
        self.deployed.keys().all(|program| self.processes.get(program).is_some_and(|it| !it.shutdown.is_cancelled()))
    }

    /// Whether `holds` was true at any moment since the program's last read.
    pub fn held_at_last_read(&self, program: Program, holds: impl Fn(&crate::api::State) -> bool) -> bool {
        self.store.ever_since(self.processes[&program].last_read, holds)
    }

    fn note_exit(&mut self, program: Program, outcome: Result<(), Fatal>) {
        self.tell(|| format!("{program:?} EXITS"));
        self.disconnect(program);
        let was_stopped = self.processes.remove(&program).is_some_and(|process| process.shutdown.is_cancelled());
        if outcome.is_err() || !was_stopped {
            self.violate(format!("{program:?} exits by itself: {:?}", outcome.map_err(|fatal| fatal.to_string())));
        }
        self.network.activity.notify_one();
    }
}
