//! Black-box scenarios: real Kubernetes, real gRPC, and the sidecars as processes.
//!
//! With `OUTRIGGER_BINARIES` naming a folder of upstream's binaries, the same scenarios run against those, and the
//! ones listed under `differs` are skipped.

#![allow(clippy::unwrap_used, clippy::panic, clippy::wildcard_imports, reason = "this is test code")]

/// Lists a module's scenarios: where upstream does the same, and where we differ on purpose. Each may be followed by
/// its [`runner::Setting`]s, as in `name @ Alone @ EachEtcd`.
macro_rules! scenarios {
    ($($list:ident: [$($name:ident $(@ $setting:ident $(($value:expr))?)*),* $(,)?],)*) => {
        pub const ALL: &[crate::runner::Scenario] = &[$($(crate::runner::Scenario {
            module: module_path!(),
            name: stringify!($name),
            differs: scenarios!(@$list),
            settings: &[$(crate::runner::Setting::$setting $(($value))?),*],
            run: |world| Box::pin($name(world)),
        },)*)*];
    };
    (@same) => { false };
    (@differs) => { true };
}

mod aliases;
mod attaching;
mod auditing;
mod bounded_waits;
mod capacity;
mod certificates;
mod chart_layouts;
mod charts;
mod claim_metadata;
mod comparing;
mod contents;
mod credentials;
mod deleting;
mod detaching;
mod dialing;
mod election;
mod endless_objects;
mod etcd_restores;
mod expanding;
mod first_lists;
mod fixtures;
mod harness;
mod installing;
mod isolation;
mod journal;
mod journal_outages;
mod keeping;
mod lagging;
mod liveness;
mod migration;
mod modifying;
mod node;
mod node_changes;
mod noise;
mod observing;
mod odd_values;
mod old_journals;
mod open_calls;
mod orphans;
mod plugin;
mod plugin_checking;
mod plugin_diagnosing;
mod plugin_retrying;
mod preflight;
mod prelude;
mod provisioning;
mod refusals;
mod refused_claims;
mod registrar;
mod resilience;
mod resizer_options;
mod resizing_duties;
mod retries;
mod reused_names;
mod roles;
mod runner;
mod shipping;
mod siblings;
mod signals;
mod slow_secrets;
mod snapshot_binding;
mod snapshot_charts;
mod snapshot_controller;
mod snapshot_crds;
mod snapshot_fixtures;
mod snapshot_groups;
mod snapshot_imports;
mod snapshot_leaks;
mod snapshot_lives;
mod snapshot_members;
mod snapshot_release;
mod snapshot_sources;
mod snapshotter;
mod snapshotter_faults;
mod snapshotter_groups;
mod snapshotter_starting;
mod soaking;
mod sources;
mod stale_lists;
mod stalled_watches;
mod starting;
mod streams;
mod topology;
mod unfinished_copies;
mod waiting;
mod windows;
mod wire;

fn main() -> anyhow::Result<std::process::ExitCode> {
    runner::run(&[
        installing::ALL,
        node::ALL,
        election::ALL,
        resilience::ALL,
        windows::ALL,
        journal_outages::ALL,
        journal::ALL,
        keeping::ALL,
        aliases::ALL,
        old_journals::ALL,
        open_calls::ALL,
        refused_claims::ALL,
        reused_names::ALL,
        bounded_waits::ALL,
        siblings::ALL,
        orphans::ALL,
        retries::ALL,
        unfinished_copies::ALL,
        lagging::ALL,
        streams::ALL,
        stalled_watches::ALL,
        etcd_restores::ALL,
        slow_secrets::ALL,
        first_lists::ALL,
        stale_lists::ALL,
        refusals::ALL,
        isolation::ALL,
        dialing::ALL,
        noise::ALL,
        odd_values::ALL,
        endless_objects::ALL,
        waiting::ALL,
        claim_metadata::ALL,
        capacity::ALL,
        roles::ALL,
        starting::ALL,
        provisioning::ALL,
        topology::ALL,
        sources::ALL,
        snapshot_lives::ALL,
        snapshot_binding::ALL,
        snapshot_sources::ALL,
        snapshot_release::ALL,
        snapshot_members::ALL,
        snapshot_imports::ALL,
        snapshot_leaks::ALL,
        snapshot_groups::ALL,
        snapshot_crds::ALL,
        snapshot_controller::ALL,
        deleting::ALL,
        attaching::ALL,
        detaching::ALL,
        node_changes::ALL,
        expanding::ALL,
        resizing_duties::ALL,
        modifying::ALL,
        resizer_options::ALL,
        snapshotter::ALL,
        snapshotter_faults::ALL,
        snapshotter_groups::ALL,
        snapshotter_starting::ALL,
        migration::ALL,
        preflight::ALL,
        plugin_diagnosing::ALL,
        plugin_retrying::ALL,
        plugin_checking::ALL,
        observing::ALL,
        signals::ALL,
        auditing::ALL,
        registrar::ALL,
        liveness::ALL,
        wire::ALL,
        credentials::ALL,
        harness::ALL,
        certificates::ALL,
        charts::ALL,
        snapshot_charts::ALL,
        chart_layouts::ALL,
        shipping::ALL,
        comparing::ALL,
        soaking::ALL,
    ])
}
