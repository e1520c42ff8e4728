//! Chooses where the configuration comes from: a kubeconfig, `--master` alone, or the pod's service account.

use std::{env, path::PathBuf};

use anyhow::{Context, ensure};
use kube::{Config, config::InClusterError};

use super::kubeconfig;

const SERVICE_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

/// The flags that say where the API server is, and who we are to it.
#[derive(Clone, Default)]
pub struct Credentials {
    /// The path of a kubeconfig.
    pub kubeconfig: Option<String>,
    /// The context to use in place of the kubeconfig's current one.
    pub context: Option<String>,
    /// The API server's URL, which overrides the kubeconfig's.
    pub master: Option<String>,
    /// Without a path, look in `$KUBECONFIG` and the home folder before the pod's service account.
    pub search_as_kubectl: bool,
}

impl Credentials {
    /// Reads files, so it blocks.
    pub(super) fn load(&self) -> anyhow::Result<Config> {
        let (paths, master) = (self.paths()?, self.master.as_deref());
        if !paths.is_empty() {
            let names: Vec<_> = paths.iter().map(|path| path.to_string_lossy()).collect();
            return kubeconfig::load(&paths, self.context.as_deref(), master)
                .with_context(|| format!("cannot use the kubeconfig {}", names.join(", ")));
        }
        match master {
            Some(master) => Ok(Config::new(kubeconfig::server_url(master, false).context("bad --master")?)),
            None => in_cluster().context("no --kubeconfig was given, and the pod's account cannot be used"),
        }
    }

    fn paths(&self) -> anyhow::Result<Vec<PathBuf>> {
        if self.kubeconfig.is_some() || !self.search_as_kubectl {
            return Ok(self.kubeconfig.iter().map(PathBuf::from).collect());
        }
        let Some(named) = env::var_os("KUBECONFIG").filter(|paths| !paths.is_empty()) else {
            let default = env::home_dir().map(|home| home.join(".kube/config"));
            return Ok(default.into_iter().filter(|path| path.exists()).collect());
        };
        let paths: Vec<_> = env::split_paths(&named).filter(|path| path.exists()).collect();
        ensure!(!paths.is_empty(), "no file in KUBECONFIG={} exists", named.display());
        Ok(paths)
    }
}

fn in_cluster() -> anyhow::Result<Config> {
    let variable =
        |name| env::var(name).ok().filter(|it| !it.is_empty()).with_context(|| format!("${name} is not set"));
    let (host, port) = (variable("KUBERNETES_SERVICE_HOST")?, variable("KUBERNETES_SERVICE_PORT")?);
    match Config::incluster() {
        // A projected volume may leave out the `namespace` file, which kube demands and client-go does not.
        Err(InClusterError::ReadDefaultNamespace(_)) => {
            let host = if host.contains(':') { format!("[{host}]") } else { host };
            let mut config = Config::new(kubeconfig::server_url(&format!("{host}:{port}"), true)?);
            config.root_cert_file = Some(format!("{SERVICE_ACCOUNT}/ca.crt").into());
            config.auth_info.token_file = Some(format!("{SERVICE_ACCOUNT}/token"));
            Ok(config)
        }
        config => Ok(config?),
    }
}
