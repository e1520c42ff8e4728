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
        Plane,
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

#[derive(Clone, Copy, PartialEq)]
pub enum Setting {
    /// A control plane that other scenarios use at the same time.
    Shared,
    /// The same, with several replicas.
    Replicas,
    /// The same, and one of them is upstream's.
    WithUpstream,
    /// The same, with Windows builds under Wine.
    Wine,
    /// A control plane of its own.
    Alone,
    /// The same, and the machine too, because it makes a heavy load.
    Heavy,
    Node,
}

pub struct Scenario {
    pub module: &'static str,
    pub name: &'static str,
    pub differs: bool,
    pub setting: Setting,
    pub run: fn(&mut World) -> LocalBoxFuture<'_, Result<()>>,
}

struct Stage {
    runtime: Runtime,
    binaries: Binaries,
    is_upstream: bool,
    runs_skipped: bool,
    plane: OnceCell<Arc<Plane>>,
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
        machine: RwLock::new(()),
    }));
    let trial = |scenario: &'static Scenario| {
        let name = format!("{}::{}", scenario.module.trim_start_matches("scenarios::"), scenario.name);
        Trial::ignorable_test(name.clone(), move || {
            stage.play(scenario, &name).map_err(|error| format!("{error:#}").into())
        })
    };
    Ok(libtest_mimic::run(&arguments, modules.iter().copied().flatten().map(trial).collect()).exit_code())
}

impl Stage {
    fn play(&self, scenario: &Scenario, name: &str) -> Result<Completion> {
        if self.is_upstream && scenario.differs && !self.runs_skipped {
            return Ok(Completion::ignored_with("differs from upstream on purpose"));
        }
        if scenario.setting == Setting::WithUpstream && self.binaries.upstreams().is_none() {
            return Ok(Completion::ignored_with("OUTRIGGER_UPSTREAM names no folder of upstream's binaries"));
        }
        let obstacle = match scenario.setting {
            Setting::Node if !node::is_inside() => node::check().err(),
            Setting::Replicas | Setting::WithUpstream => sidecar::can_name_hosts().err(),
            Setting::Wine => crate::windows::builds().err(),
            _ => None,
        };
        if let Some(obstacle) = obstacle {
            ensure!(std::env::var_os("OUTRIGGER_SKIP_NOTHING").is_none(), "{obstacle:#}");
            return Ok(Completion::ignored_with(format!("{obstacle:#}")));
        }
        let _turn =
            if scenario.setting == Setting::Heavy { Ok(self.machine.write()) } else { Err(self.machine.read()) };
        if scenario.setting == Setting::Node && !node::is_inside() {
            self.runtime.block_on(play_inside_node(name))?;
        } else {
            self.runtime.block_on(self.play_here(scenario))?;
        }
        Ok(Completion::Completed)
    }

    async fn play_here(&self, scenario: &Scenario) -> Result<()> {
        let own_plane = async || Plane::on_loopback().await.map(Arc::new);
        let plane = match scenario.setting {
            Setting::Shared | Setting::Replicas | Setting::WithUpstream | Setting::Wine => {
                self.plane.get_or_try_init(own_plane).await?.clone()
            }
            Setting::Alone | Setting::Heavy => own_plane().await?,
            Setting::Node => {
                let node = Node::start(&self.binaries).await?;
                NODE.get_or_init(|| node).plane.clone()
            }
        };
        let mut world = World::new(plane, &self.binaries).await?;
        // Upstream's attacher writes an event that its role forbids.
        world.expects_refusals = self.is_upstream;
        let outcome = AssertUnwindSafe((scenario.run)(&mut world)).catch_unwind().await;
        let outcome = outcome.unwrap_or_else(|panic| {
            Err(anyhow!("{}", panic.downcast_ref::<String>().map_or("an assertion failed", |text| text)))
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
