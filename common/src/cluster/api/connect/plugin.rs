//! A kubeconfig's `exec` plugin: a program that prints a token or a certificate.

use std::{
    io::IsTerminal,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::Arc,
};

use anyhow::{Context, anyhow, ensure};
use base64::{Engine, engine::general_purpose::STANDARD as BASE64};
use http::HeaderValue;
use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::sync::Mutex;

use super::{
    credentials::authorization,
    tls::{Pem, Tls},
    yaml::Fields,
};

pub struct Plugin {
    program: PathBuf,
    arguments: Vec<String>,
    environment: Vec<(String, String)>,
    is_interactive: bool,
    install_hint: String,
    /// Locked while the program runs, so that it runs once for all who wait.
    issued: Arc<Mutex<Option<Arc<Issued>>>>,
}

pub struct Issued {
    pub header: Option<HeaderValue>,
    pub identity: Option<[Pem; 2]>,
    expires: Option<Timestamp>,
}

impl Plugin {
    pub fn new(exec: &Value, folder: &Path, cluster: &Value, tls: &Tls) -> anyhow::Result<Self> {
        let command = exec.text("command")?.context("the exec plugin has no command")?;
        let version = exec.text("apiVersion")?.context("the exec plugin has no apiVersion")?;
        let is_interactive = exec["interactiveMode"] != "Never" && std::io::stdin().is_terminal();
        let mut request =
            json!({"apiVersion": version, "kind": "ExecCredential", "spec": {"interactive": is_interactive}});
        if exec.is_on("provideClusterInfo")? {
            let extension =
                cluster.list("extensions")?.iter().find(|it| it["name"] == "client.authentication.k8s.io/exec");
            request["spec"]["cluster"] = json!({
                "server": cluster["server"],
                "tls-server-name": tls.server_name,
                "insecure-skip-tls-verify": tls.trusts_anyone,
                "certificate-authority-data": tls.authority.as_ref().map(Pem::read).transpose()?.map(|pem| BASE64.encode(pem)),
                "proxy-url": cluster["proxy-url"],
                "config": extension.map(|it| &it["extension"]),
            });
        }
        let mut environment = vec![("KUBERNETES_EXEC_INFO".to_owned(), request.to_string())];
        for variable in exec.list("env")? {
            environment.push((variable.text("name")?.unwrap_or_default(), variable.text("value")?.unwrap_or_default()));
        }
        Ok(Self {
            program: if command.contains(std::path::is_separator) { folder.join(command) } else { command.into() },
            arguments: exec.texts("args")?,
            environment,
            is_interactive,
            install_hint: exec.text("installHint")?.unwrap_or_default(),
            issued: Arc::default(),
        })
    }

    pub async fn credential(&self) -> anyhow::Result<Arc<Issued>> {
        let mut issued = self.issued.clone().lock_owned().await;
        if let Some(valid) = issued.as_ref().filter(|it| it.expires.is_none_or(|at| Timestamp::now() < at)) {
            return Ok(valid.clone());
        }
        let (mut command, hint) = (Command::new(&self.program), self.install_hint.clone());
        command.args(&self.arguments).envs(self.environment.iter().cloned()).stderr(Stdio::inherit());
        command.stdin(if self.is_interactive { Stdio::inherit() } else { Stdio::null() });
        // The lock goes with the run, so that a caller who gives up does not make way for a second.
        let run = move || anyhow::Ok(issued.insert(run(command, &hint)?.into()).clone());
        tokio::task::spawn_blocking(run)
            .await?
            .with_context(|| format!("the exec plugin {} failed", self.program.display()))
    }

    /// For when the server has refused the credential.
    pub async fn forget(&self) {
        self.issued.lock().await.take();
    }
}

fn run(mut command: Command, install_hint: &str) -> anyhow::Result<Issued> {
    let output = command.output().map_err(|error| anyhow!(format!("{error} {install_hint}").trim().to_owned()))?;
    ensure!(output.status.success(), "it ended with {}", output.status);
    let status = &serde_json::from_slice::<Value>(&output.stdout).context("it did not print JSON")?["status"];
    let pair = status.text("clientCertificateData")?.zip(status.text("clientKeyData")?);
    let issued = Issued {
        header: status.text("token")?.map(|token| authorization("Bearer", &token)).transpose()?,
        identity: pair.map(|(certificate, key)| [certificate, key].map(|pem| Pem::Data(pem.into()))),
        expires: status.text("expirationTimestamp")?.map(|at| at.parse()).transpose()?,
    };
    ensure!(issued.header.is_some() || issued.identity.is_some(), "it printed neither a token nor a certificate");
    Ok(issued)
}

#[cfg(test)]
#[cfg(unix)]
mod tests {
    use super::*;

    fn plugin(script: &str) -> Plugin {
        let exec =
            json!({"apiVersion": "v", "command": "sh", "args": ["-c", script], "env": [{"name": "A", "value": "a"}]});
        Plugin::new(&exec, Path::new("/"), &Value::Null, &Tls::default()).unwrap()
    }

    #[tokio::test]
    async fn a_token_is_kept_until_it_expires_or_is_refused() {
        // Each run prints its process ID.
        let until = |year| {
            plugin(&format!(
                r#"echo '{{"status": {{"token": "'$A$$'", "expirationTimestamp": "{year}-01-01T00:00:00Z"}}}}'"#
            ))
        };
        let token = async |plugin: &Plugin| plugin.credential().await.unwrap().header.clone().unwrap();
        let (lasting, expired) = (until(2999), until(2000));
        let first = token(&lasting).await;
        assert!(first.as_bytes().starts_with(b"Bearer a"));
        assert_eq!(token(&lasting).await, first);
        lasting.forget().await;
        assert_ne!(token(&lasting).await, first);
        assert_ne!(token(&expired).await, token(&expired).await);
    }

    #[tokio::test]
    async fn a_failure_is_named() {
        for (script, cause) in
            [("exit 3", "exit status: 3"), ("echo hunter2", "did not print JSON"), ("echo {}", "neither")]
        {
            let error = format!("{:#}", plugin(script).credential().await.err().unwrap());
            assert!(error.contains(cause) && !error.contains("hunter2"), "{error}");
        }
    }
}
