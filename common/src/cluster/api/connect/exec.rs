//! Runs an exec plugin. kube does not tell when a token expires, and runs the plugin for each request in its last minute.

use std::{
    io::{IsTerminal, stdin},
    process::{Command, Stdio},
};

use anyhow::{Context, anyhow, ensure};
use base64::{Engine, engine::general_purpose::STANDARD as BASE64};
use jiff::Timestamp;
use kube::config::{AuthInfo, ExecConfig, ExecInteractiveMode};
use serde::Deserialize;
use serde_json::json;

#[derive(Deserialize)]
struct ExecCredential {
    status: Option<Status>,
}

/// It has no `Debug`, and the parser's errors are not passed on, because both would quote a credential.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Status {
    token: Option<String>,
    client_certificate_data: Option<String>,
    client_key_data: Option<String>,
    expiration_timestamp: Option<String>,
}

/// Gives `user` the credentials that `plugin` prints, and tells when they expire. It blocks.
pub fn log_in(plugin: &ExecConfig, user: &mut AuthInfo) -> anyhow::Result<Option<Timestamp>> {
    let printed: ExecCredential = serde_saphyr::from_slice(&run(plugin)?)
        .map_err(|_| anyhow!("the exec plugin did not print an ExecCredential in JSON"))?;
    let status = printed.status.context("the exec plugin's ExecCredential did not contain a status")?;
    let given = |field: Option<String>| field.filter(|text| !text.is_empty());
    user.token = given(status.token).map(Into::into);
    if let Some((certificate, key)) = given(status.client_certificate_data).zip(given(status.client_key_data)) {
        user.client_certificate_data = Some(BASE64.encode(certificate));
        user.client_key_data = Some(BASE64.encode(key).into());
    }
    ensure!(
        user.token.is_some() || user.client_certificate_data.is_some(),
        "the exec plugin printed neither a token nor a certificate"
    );
    given(status.expiration_timestamp)
        .map(|time| crate::cluster::decode_json(json!(time).to_string().as_bytes()))
        .transpose()
        .map_err(|_| anyhow!("the exec plugin printed a bad expirationTimestamp"))
}

/// Gives the plugin's output. As with client-go, its standard error is ours.
fn run(plugin: &ExecConfig) -> anyhow::Result<Vec<u8>> {
    let program = plugin.command.as_deref().unwrap_or_default();
    let is_interactive = plugin.interactive_mode != Some(ExecInteractiveMode::Never) && stdin().is_terminal();
    let mut info = json!({"kind": "ExecCredential", "apiVersion": plugin.api_version});
    info["spec"]["interactive"] = is_interactive.into();
    if let Some(cluster) = &plugin.cluster {
        info["spec"]["cluster"] = json!(cluster);
    }

    let mut command = Command::new(program);
    command.args(plugin.args.iter().flatten());
    for variable in plugin.env.iter().flatten() {
        if let Some(name) = variable.get("name") {
            command.env(name, variable.get("value").map_or("", String::as_str));
        }
    }
    command.env("KUBERNETES_EXEC_INFO", info.to_string());
    command.stdin(if is_interactive { Stdio::inherit() } else { Stdio::null() }).stderr(Stdio::inherit());
    let output = command.output().map_err(|error| {
        let hint = plugin.install_hint.as_deref().unwrap_or_default();
        anyhow!(format!("cannot run the exec plugin {program}: {error} {hint}").trim().to_owned())
    })?;
    ensure!(output.status.success(), "the exec plugin {program} ended with {}", output.status);
    Ok(output.stdout)
}
