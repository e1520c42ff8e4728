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
        // Debian's Prometheus cannot discover pods.
        let targets = json!([{"targets": targets(&monitor["spec"], &world.api.list("Pod").await?), "labels": {"namespace": world.name}}]);
        let job = json!({"job_name": format!("{}/{}", world.name, text(&monitor["metadata"]["name"])), "static_configs": targets});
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

/// The addresses that a monitor selects.
fn targets(monitor: &Value, pods: &[Value]) -> Vec<String> {
    let items = |list: &Value| list.as_array().cloned().unwrap_or_default();
    let is_selected = |pod: &&Value| {
        let mut wanted = monitor["selector"]["matchLabels"].as_object().into_iter().flatten();
        wanted.all(|(key, value)| pod["metadata"]["labels"][key] == *value)
    };
    let is_scraped = |port: &Value| items(&monitor["podMetricsEndpoints"]).iter().any(|it| it["port"] == port["name"]);
    let mut targets = Vec::new();
    for pod in pods.iter().filter(is_selected) {
        let ports = items(&pod["spec"]["containers"]).into_iter().flat_map(|container| items(&container["ports"]));
        targets.extend(
            ports.filter(is_scraped).map(|port| format!("{}:{}", text(&pod["status"]["podIP"]), port["containerPort"])),
        );
    }
    targets
}
