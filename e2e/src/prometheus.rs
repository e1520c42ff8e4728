//! A real Prometheus, set up as the Prometheus Operator would from a `PodMonitor` and a `PrometheusRule`.

use std::{collections::BTreeSet, fs, process::Command};

use anyhow::{Result, ensure};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};

use crate::{
    api::text,
    cluster::tools,
    process::{self, Process},
    sidecar::http_get,
    wait,
    world::World,
};

/// The words of a query that are neither series, labels nor functions.
const KEYWORDS: [&str; 6] = ["and", "by", "group_left", "on", "or", "unless"];
const AGGREGATIONS: [&str; 4] = ["avg", "max", "min", "sum"];

pub struct Prometheus {
    port: u16,
    _process: Process,
}

impl Prometheus {
    pub async fn start(world: &World, monitor: &Value, rules: &Value) -> Result<Self> {
        let keep = |label: &str, pattern: &str| json!({"action": "keep", "source_labels": [format!("__meta_kubernetes_pod_{label}")], "regex": pattern});
        let ports = monitor["spec"]["podMetricsEndpoints"].as_array().into_iter().flatten().map(|it| text(&it["port"]));
        let mut relabelling = vec![
            keep("container_port_name", &ports.collect::<Vec<_>>().join("|")),
            json!({"source_labels": ["__meta_kubernetes_namespace"], "target_label": "namespace"}),
        ];
        for (key, value) in monitor["spec"]["selector"]["matchLabels"].as_object().into_iter().flatten() {
            relabelling.push(keep(&format!("label_{}", key.replace(['.', '/'], "_")), text(value)));
        }
        let job = json!({
            "job_name": format!("{}/{}", world.name, text(&monitor["metadata"]["name"])),
            "kubernetes_sd_configs": [{"role": "pod", "kubeconfig_file": world.plane.admin_kubeconfig}],
            "relabel_configs": relabelling,
        });
        let config = json!({"global": {"scrape_interval": "2s", "evaluation_interval": "2s"}, "rule_files": ["rules.json"], "scrape_configs": [job]});
        fs::write(world.folder.join("prometheus.json"), config.to_string())?;
        fs::write(world.folder.join("rules.json"), rules["spec"].to_string())?;

        let port = process::free_port()?;
        let mut command = Command::new(tools::find("prometheus")?);
        command.current_dir(&world.folder).args(["--config.file=prometheus.json", "--storage.tsdb.path=series"]);
        command.arg(format!("--web.listen-address=127.0.0.1:{port}"));
        let process = Process::spawn(&mut command, &world.folder.join("prometheus.log"))?;
        let is_ready = || http_get(port, "/-/ready").ok().filter(|(status, _)| *status == 200);
        wait::find("Prometheus", async || process.ensure_running().map(|()| is_ready())).await?;
        Ok(Self { port, _process: process })
    }

    pub fn query(&self, query: &str) -> Result<Vec<Value>> {
        let path = format!("/api/v1/query?query={}", utf8_percent_encode(query, NON_ALPHANUMERIC));
        let reply: Value = serde_json::from_str(&http_get(self.port, &path)?.1)?;
        ensure!(reply["status"] == "success", "{query}: {}", reply["error"]);
        Ok(reply["data"]["result"].as_array().cloned().unwrap_or_default())
    }

    /// Runs `query`, and gives its words that are neither a series nor a label of one of its series.
    pub fn unknown_names(&self, query: &str) -> Result<BTreeSet<String>> {
        self.query(query)?;
        let is_in_name = |letter: char| letter.is_ascii_alphanumeric() || "_:(".contains(letter);
        let unquoted = query.split('"').step_by(2).collect::<Vec<_>>().join(" ").replace('(', "( ");
        let is_name = |word: &&str| word.starts_with(char::is_alphabetic) && !word.ends_with('(');
        let words = unquoted.split(|letter| !is_in_name(letter)).filter(is_name);
        let mut unknown: BTreeSet<_> =
            words.filter(|word| !KEYWORDS.contains(word) && !AGGREGATIONS.contains(word)).map(String::from).collect();
        for word in unknown.clone() {
            for series in self.query(&format!("{{__name__=\"{word}\"}}"))? {
                unknown.retain(|other| *other != word && series["metric"].get(other).is_none());
            }
        }
        Ok(unknown)
    }
}
