//! `why`: what blocks one object.

use std::time::Duration;

use anyhow::bail;
use jiff::Timestamp;
use outrigger_common::cluster::api::Api;
use serde::Serialize;

use crate::{
    cluster::{Loader, Unread},
    diagnosis::{
        self, Blocker,
        finalizer::{self, Finalizer},
    },
    name::Name,
    terminal::{BAD, BOLD, DOUBTFUL, GOOD, Terminal, Verdict, age},
    tree::Tree,
};

#[derive(Serialize)]
struct Report {
    verdict: Verdict,
    object: Tree,
    blocker: Option<Blocker>,
    /// Those of the blocker's object, if that is deleted.
    finalizers: Vec<Finalizer>,
    unread: Vec<Unread>,
}

/// Fails unless the object exists and can be read, or is a PV that the provisioner says is missing.
pub async fn find(loader: &mut Loader, name: &Name) -> anyhow::Result<()> {
    match loader.answer(|view| diagnosis::meta(view, name).is_some()).await {
        (true, _) => Ok(()),
        (false, unread) => match unread.first() {
            Some(unread) => bail!("cannot read {name}: {}", unread.error),
            None if loader.answer(|view| diagnosis::of_object(view, name).is_some()).await.0 => Ok(()),
            None => bail!("there is no {name}"),
        },
    }
}

pub async fn run(api: Api, name: &Name, patience: Duration, out: &mut Terminal) -> anyhow::Result<Verdict> {
    let mut loader = Loader::new(api);
    find(&mut loader, name).await?;
    // What only the tree would show has no bearing on the verdict.
    let (object, _) = loader.answer(|view| Tree::of(view, name)).await;
    let (blocker, unread) = loader.answer(|view| diagnosis::diagnose(view, name)).await;
    let blocker = blocker.map(|blocker| blocker.with_command_flags(&out.cluster_flags));
    let at = blocker.as_ref().map_or(name, |blocker| &blocker.at);
    let deletion = diagnosis::meta(&mut loader.view(), at).and_then(|meta| meta.deletion.as_ref());
    let finalizers =
        deletion.iter().flat_map(|it| &it.finalizers).map(|it| finalizer::describe(at.resource, it)).collect();
    let is_stuck = blocker.as_ref().is_some_and(|blocker| blocker.is_stuck(loader.now, patience));
    let report = Report { verdict: Verdict::of(is_stuck, !unread.is_empty()), object, blocker, finalizers, unread };
    if out.wants_json {
        out.json(&report);
    } else {
        report.print(loader.now, out);
    }
    Ok(report.verdict)
}

impl Report {
    fn print(&self, now: Timestamp, out: &mut Terminal) {
        self.object.lines().iter().for_each(|line| out.line(line));
        out.line("");
        match &self.blocker {
            Some(blocker) => self.print_blocker(blocker, now, out),
            None if self.unread.is_empty() => out.styled(GOOD, "Nothing in its storage blocks it."),
            None => out.styled(DOUBTFUL, "Cannot tell."),
        }
        for Finalizer { name, owner, cost_of_removal } in &self.finalizers {
            out.line(format_args!("  Finalizer   {name}, of {owner}"));
            out.line(format_args!("              If you remove it, {cost_of_removal}."));
        }
        self.unread.iter().for_each(|unread| out.styled(DOUBTFUL, unread));
    }

    fn print_blocker(&self, blocker: &Blocker, now: Timestamp, out: &mut Terminal) {
        let (style, state) = if self.verdict == Verdict::Problem { (BAD, "Stuck") } else { (BOLD, "Waiting") };
        let duration = blocker.since.map_or(String::new(), |since| format!(" for {}", age(since, now)));
        out.styled(style, format_args!("{state}{duration}: {}", blocker.cause.title));
        out.line(format_args!("  At          {}", blocker.at));
        out.line(format_args!("  Detail      {}", blocker.detail));
        if let Some(error) = &blocker.last_error {
            let when = blocker.last_error_time.map_or(String::new(), |time| format!(" ({} ago)", age(time, now)));
            out.line(format_args!("  Last error  {error}{when}"));
        }
        for (number, sentence) in blocker.cause.remedy.split_inclusive(". ").enumerate() {
            out.line(format_args!("  {:12}{sentence}", if number == 0 { "Remedy" } else { "" }));
        }
        if let Some(command) = &blocker.command {
            out.line(format_args!("  Command     {command}"));
        }
    }
}
