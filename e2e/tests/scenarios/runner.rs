//! Gives each scenario its setting, and reports as `cargo test` does.

use std::{
    panic::AssertUnwindSafe,
    process::ExitCode,
    sync::{Arc, OnceLock},
};

use anyhow::{Result, anyhow, ensure};
use futures_util::{FutureExt, future::LocalBoxFuture};
use libtest_mimic::{Arguments, Completion, Trial};
use outrigger_e2e::{
    binaries::Binaries,
    cluster::{
        Plane, PlaneOptions,
        node::{self, Node},
        tools,
    },
    process::{self, Process},
    sidecar,
    world::World,
};
use parking_lot::RwLock;
use tokio::{runtime::Runtime, sync::OnceCell};

/// Scenarios mostly wait.
const THREADS: usize = 6;

/// What a scenario needs. With none, it has a control plane that other scenarios use at the same time.
#[derive(Clone, Copy, PartialEq)]
pub enum Setting {
    /// Several replicas.
    Replicas,
    /// Several replicas, one of which is upstream's.
    WithUpstream,
    /// Windows builds under Wine.
    Wine,
    /// A control plane of its own.
    Alone,
    /// A control plane of its own, whose API server has these flags too.
    Flags(&'static str),
    /// A control plane of its own, of this pinned version.
    Kubernetes(&'static str),
    /// A control plane of its own, and the machine too, because it makes a heavy load.
    Heavy,
    /// A whole node.
    Node,
    /// A second run on etcd 3.4, where the API server sends no bookmark for a quiet kind.
    EachEtcd,
    /// Kubernetes of this minor version or later.
    Since(u32),
}

pub struct Scenario {
    pub module: &'static str,
    pub name: &'static str,
    pub differs: bool,
    pub settings: &'static [Setting],
    pub run: fn(&mut World) -> LocalBoxFuture<'_, Result<()>>,
}

impl Scenario {
    fn has(&self, setting: Setting) -> bool {
        self.settings.contains(&setting)
    }

    /// The options of its own control plane, unless it shares one.
    fn own_plane(&self) -> Option<PlaneOptions> {
        let mut options: Option<PlaneOptions> = None;
        for setting in self.settings {
            match *setting {
                Setting::Alone | Setting::Heavy => options = Some(options.unwrap_or_default()),
                Setting::Flags(flags) => options.get_or_insert_default().flags = flags,
                Setting::Kubernetes(version) => options.get_or_insert_default().kubernetes = Some(version),
                _ => {}
            }
        }
        options
    }

    /// Says why this machine cannot run it, if it cannot.
    fn check_machine(&self, etcd: Option<&str>) -> Result<()> {
        for setting in self.settings {
            match setting {
                Setting::Node if !node::is_inside() => node::check()?,
                Setting::Replicas | Setting::WithUpstream => sidecar::can_name_hosts()?,
                Setting::Wine => drop(crate::windows::builds()?),
                Setting::Kubernetes(version) => drop(tools::pinned("kube-apiserver", version)?),
                _ => {}
            }
        }
        if let Some(version) = etcd {
            tools::pinned("etcd", version)?;
        }
        Ok(())
    }
}

struct Stage {
    runtime: Runtime,
    binaries: Binaries,
    is_upstream: bool,
    runs_skipped: bool,
    plane: OnceCell<Arc<Plane>>,
    plane_on_old_etcd: OnceCell<Arc<Plane>>,
    machine: RwLock<()>,
}

pub static NODE: OnceLock<Node> = OnceLock::new();

pub fn run(modules: &[&'static [Scenario]]) -> Result<ExitCode> {
    let mut arguments = Arguments::from_args();
    arguments.test_threads.get_or_insert(THREADS);
    let binaries = if node::is_inside() || arguments.list {
        Binaries::locate()?
    } else {
        Binaries::build(&["--test", "scenarios"])?
    };
    let stage: &Stage = Box::leak(Box::new(Stage {
        runtime: Runtime::new()?,
        is_upstream: !arguments.list && binaries.are_upstreams()?,
        runs_skipped: arguments.include_ignored,
        binaries,
        plane: OnceCell::new(),
        plane_on_old_etcd: OnceCell::new(),
        machine: RwLock::new(()),
    }));
    let mut trials = Vec::new();
    for scenario in modules.iter().copied().flatten() {
        let name = format!("{}::{}", scenario.module.trim_start_matches("scenarios::"), scenario.name);
        if scenario.has(Setting::EachEtcd) {
            trials.push(stage.trial(scenario, format!("{name}::on_etcd_3_4"), Some(tools::OLD_ETCD)));
        }
        trials.push(stage.trial(scenario, name, None));
    }
    Ok(libtest_mimic::run(&arguments, trials).exit_code())
}

impl Stage {
    fn trial(&'static self, scenario: &'static Scenario, name: String, etcd: Option<&'static str>) -> Trial {
        Trial::ignorable_test(name.clone(), move || {
            self.play(scenario, &name, etcd).map_err(|error| format!("{error:#}").into())
        })
    }

    fn play(&self, scenario: &Scenario, name: &str, etcd: Option<&'static str>) -> Result<Completion> {
        if self.is_upstream && scenario.differs && !self.runs_skipped {
            return Ok(Completion::ignored_with("differs from upstream on purpose"));
        }
        if scenario.has(Setting::WithUpstream) && self.binaries.upstreams().is_none() {
            return Ok(Completion::ignored_with("OUTRIGGER_UPSTREAM names no folder of upstream's binaries"));
        }
        if let Err(obstacle) = scenario.check_machine(etcd) {
            ensure!(std::env::var_os("OUTRIGGER_SKIP_NOTHING").is_none(), "{obstacle:#}");
            return Ok(Completion::ignored_with(format!("{obstacle:#}")));
        }
        let is_heavy = scenario.has(Setting::Heavy);
        let _whole_machine = is_heavy.then(|| self.machine.write());
        let _share_of_machine = (!is_heavy).then(|| self.machine.read());
        if scenario.has(Setting::Node) && !node::is_inside() {
            self.runtime.block_on(play_inside_node(name))?;
            return Ok(Completion::Completed);
        }
        let plane = self.runtime.block_on(self.plane_for(scenario, etcd))?;
        for setting in scenario.settings {
            if let Setting::Since(minor) = *setting
                && plane.minor_version < minor
            {
                return Ok(Completion::ignored_with(format!("it needs Kubernetes 1.{minor}")));
            }
        }
        self.runtime.block_on(self.play_here(scenario, plane))?;
        Ok(Completion::Completed)
    }

    async fn plane_for(&self, scenario: &Scenario, etcd: Option<&'static str>) -> Result<Arc<Plane>> {
        if scenario.has(Setting::Node) {
            let node = Node::start(&self.binaries).await?;
            return Ok(NODE.get_or_init(|| node).plane.clone());
        }
        let own = scenario.own_plane();
        let start = async || Plane::with_options(PlaneOptions { etcd, ..own.unwrap_or_default() }).await.map(Arc::new);
        if own.is_some() {
            return start().await;
        }
        let shared = if etcd.is_some() { &self.plane_on_old_etcd } else { &self.plane };
        shared.get_or_try_init(start).await.cloned()
    }

    async fn play_here(&self, scenario: &Scenario, plane: Arc<Plane>) -> Result<()> {
        let mut world = World::new(plane, &self.binaries).await?;
        // Upstream's attacher writes an event that its role forbids.
        world.expects_refusals = self.is_upstream;
        let outcome = AssertUnwindSafe((scenario.run)(&mut world)).catch_unwind().await;
        let outcome = outcome.unwrap_or_else(|panic| {
            let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
            Err(anyhow!("{}", message.unwrap_or("an assertion failed")))
        });
        let logs = || world.logs().iter().map(|log| process::tail(log)).collect::<Vec<_>>().join("\n");
        let chart_suffices = |()| if self.is_upstream { Ok(()) } else { crate::charts::check_rules_cover(&world) };
        outcome
            .and_then(|()| world.check_conduct())
            .and_then(chart_suffices)
            .map_err(|error| anyhow!("{error:#}\n{}", logs()))
    }
}

async fn play_inside_node(name: &str) -> Result<()> {
    // They cannot be downloaded from inside.
    ["helm", "kubectl", "prometheus"].into_iter().try_for_each(|name| tools::find(name).map(drop))?;
    let mut command = node::enter(&std::env::current_exe()?)?;
    let inner =
        Process::spawn(command.args(["--exact", name, "--include-ignored"]), &process::scratch()?.join("node.log"))?;
    while inner.status().is_none() {
        tokio::time::sleep(std::time::Duration::from_millis(100)).await;
    }
    ensure!(inner.exit_code().await? == Some(0) && inner.log().contains("1 passed"), "{}", inner.log());
    Ok(())
}
