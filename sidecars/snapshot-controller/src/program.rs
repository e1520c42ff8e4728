//! Start-up: the wait for the CRDs, and then the election.

use std::time::Duration;

use anyhow::{Context, anyhow};
use outrigger_common::{
    cluster::{
        self,
        api::{Api, Rule},
    },
    controller::{self, Identity, ReadinessGate, Runtime, Spec, Term},
    environment::Environment,
    process::{Fatal, Program, Shutdown, flags::StrayWord},
    retry::{Backoff, LastError},
    snapshot::kind,
    text::with_causes,
};
use tokio::time::{sleep, timeout};

use crate::{controller::Controller, operations, options::Options, rules::rules};

pub const PROGRAM: Program = Program {
    name: "snapshot-controller",
    about: "Binds VolumeSnapshots to their contents and orders their deletion, for every CSI driver of a cluster.",
    stray_word: StrayWord::EndsFlags,
    log_target: env!("CARGO_CRATE_NAME"),
    metrics: &[operations::METRICS, cluster::METRICS],
};

const MIN_CRD_DEADLINE: Duration = Duration::from_secs(1);
const CRD_BACKOFF: Backoff = Backoff { start: Duration::from_millis(100), max: Duration::from_secs(2) };

impl Spec for Options {
    const PROGRAM: &str = PROGRAM.name;

    fn common(&self) -> &controller::Options {
        &self.common
    }

    /// One controller serves every driver.
    fn lease_name(_: &str) -> String {
        "snapshot-controller-leader".into()
    }

    fn own_rules(&self) -> Vec<Rule> {
        rules(self)
    }
}

/// Runs the controller until a shutdown.
pub async fn run(options: Options, shutdown: Shutdown) -> Result<(), Fatal> {
    options.check(Environment::PROCESS)?;
    let runtime = Runtime::start(&options, ReadinessGate::always_open()).await?;
    operations::show_in_flight(0);
    let Some(crds) = shutdown.run_until_cancelled(wait_for_crds(runtime.api(), &options)).await else {
        return Ok(());
    };
    crds?;
    let identity = Identity {
        lease: Options::lease_name(""),
        event_source: Some(PROGRAM.name.into()),
        host: gethostname::gethostname().display().to_string(),
    };
    let start = async |term: &Term, (): &()| {
        Controller::start(term, &options).await;
        Ok(())
    };
    runtime.run(identity, options.rules(), shutdown, start).await
}

/// The stock Deployment has no probe. It takes a pod that outlives this wait for one that can work.
async fn wait_for_crds(api: &Api, options: &Options) -> anyhow::Result<()> {
    let deadline = options.crd_deadline.max(MIN_CRD_DEADLINE);
    let mut cause = "the API server has not answered".to_owned();
    let wait = async {
        let (mut failures, mut last_error) = (0_u32, LastError::default());
        loop {
            match check_crds(api).await {
                Ok(()) => return,
                Err(error) => cause = with_causes(&*error),
            }
            if last_error.is_new(&cause) {
                tracing::warn!(err = cause, "Waiting for the snapshot CRDs");
            }
            failures = failures.saturating_add(1);
            sleep(CRD_BACKOFF.after(failures)).await;
        }
    };
    let outcome = timeout(deadline, wait).await;
    outcome.map_err(|_| anyhow!("the snapshot CRDs are not usable after {deadline:?}: {cause}"))
}

async fn check_crds(api: &Api) -> anyhow::Result<()> {
    for kind in [kind::SNAPSHOT, kind::CONTENT, kind::CLASS] {
        api.check_listable(kind).await.with_context(|| format!("cannot list {}", kind.plural))?;
    }
    Ok(())
}
