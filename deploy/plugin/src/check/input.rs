//! Reads manifests from files, or from the cluster.

use std::{
    fs::File,
    io::{self, Read},
    path::PathBuf,
};

use anyhow::{Context, anyhow, ensure};
use k8s_openapi::api::{apps::v1 as apps, rbac::v1 as rbac};
use outrigger_common::{
    cluster::{
        Kind,
        api::{Api, ApiError, Encoded, Selector},
    },
    text::with_causes,
};
use serde_json::Value;
use serde_saphyr::options::DuplicateKeyPolicy;

use super::manifests::Manifests;
use crate::{cluster::Unread, terminal::Progress};

const MAX_FILE_BYTES: usize = 64 << 20;
/// A chart's CRDs can have far more YAML nodes than the parser allows by default.
const MAX_NODES: usize = 5_000_000;

impl Manifests {
    pub fn of_files(paths: &[PathBuf], namespace: Option<&str>) -> anyhow::Result<Self> {
        let mut manifests = Self { namespace: namespace.map(String::from), ..Self::default() };
        for path in paths {
            if path.as_os_str() == "-" {
                manifests.read(io::stdin().lock()).context("cannot read standard input")?;
            } else {
                let read = File::open(path).map_err(anyhow::Error::from).and_then(|file| manifests.read(file));
                read.with_context(|| format!("cannot read {}", path.display()))?;
            }
        }
        Ok(manifests)
    }

    /// Reads a stream of YAML or JSON documents.
    pub(super) fn read(&mut self, stream: impl Read) -> anyhow::Result<()> {
        let mut bytes = Vec::new();
        stream.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() <= MAX_FILE_BYTES, "it is larger than {} MiB", MAX_FILE_BYTES >> 20);
        let options = serde_saphyr::options! {
            budget: serde_saphyr::budget! {
                max_documents: MAX_NODES,
                max_nodes: MAX_NODES,
                max_events: 2 * MAX_NODES,
            },
            // kubectl applies a manifest that repeats a key, and some charts do.
            duplicate_keys: DuplicateKeyPolicy::LastWins,
            strict_booleans: true,
            with_snippet: false,
        };
        let mut objects = 0;
        for (number, document) in
            serde_saphyr::read_with_options::<_, Value>(&mut bytes.as_slice(), options).enumerate()
        {
            let document = document.map_err(|error| anyhow!(with_causes(&error)))?;
            objects += self.add_document(document, "", number + 1)?;
        }
        ensure!(objects > 0, "it holds no Kubernetes object");
        Ok(())
    }

    /// Gives the number of objects in it. The items of a `DeploymentList` and the like may leave out their kind.
    fn add_document(&mut self, mut document: Value, implied_kind: &str, number: usize) -> anyhow::Result<usize> {
        let kind = document["kind"].as_str().unwrap_or(implied_kind).to_owned();
        if let Some(item_kind) = kind.strip_suffix("List")
            && let Some(Value::Array(items)) = document.get_mut("items").map(Value::take)
        {
            return items.into_iter().map(|item| self.add_document(item, item_kind, number)).sum();
        }
        if kind.is_empty() {
            self.skipped.push(format!("Document {number}"));
            return Ok(0);
        }
        let name = document["metadata"]["name"].as_str().unwrap_or_default().to_owned();
        self.add(&kind, document).with_context(|| format!("the {kind} {name:?} is malformed"))?;
        Ok(1)
    }

    /// Reads the workloads of one namespace, or of all if it is empty, and the roles that may apply to them.
    pub async fn of_cluster(api: &Api, namespace: &str) -> Self {
        let mut manifests = Self { has_all_roles: true, has_all_namespaces: namespace.is_empty(), ..Self::default() };
        for kind in [Kind::of::<apps::Deployment>(), Kind::of::<apps::StatefulSet>(), Kind::of::<apps::DaemonSet>()] {
            manifests.list(api, kind, namespace).await;
        }
        // A sidecar may hold its election in another namespace than its own.
        for kind in [
            Kind::of::<rbac::ClusterRole>(),
            Kind::of::<rbac::ClusterRoleBinding>(),
            Kind::of::<rbac::Role>(),
            Kind::of::<rbac::RoleBinding>(),
        ] {
            manifests.has_all_roles &= manifests.list(api, kind, "").await;
        }
        if !manifests.has_all_roles {
            // With only some of the bindings, rules would seem to be missing that are not.
            manifests.bindings.clear();
        }
        manifests
    }

    /// Tells whether every object was read.
    async fn list(&mut self, api: &Api, kind: Kind, namespace: &str) -> bool {
        let (mut progress, mut first_error) = (Progress::new(kind.plural), None);
        let add = |object: &Encoded| {
            progress.advance();
            let added = object.decode().and_then(|object| self.add(kind.name, object).map_err(ApiError::from));
            first_error = first_error.take().or(added.err());
        };
        let listed = api.list(kind, &Selector { namespace: namespace.into(), ..Selector::default() }, add).await;
        let Some(error) = listed.err().or(first_error) else { return true };
        self.unread.push(Unread { what: kind.plural.into(), error: error.to_string() });
        false
    }
}
