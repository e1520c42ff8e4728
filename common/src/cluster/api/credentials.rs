//! Where the API server is, and who we are to it.

use anyhow::{Context, anyhow, ensure};
use kube::{
    Config,
    config::{KubeConfigOptions, Kubeconfig, KubeconfigError},
};

#[derive(Default)]
pub struct Credentials {
    pub kubeconfig: Option<String>,
    pub context: Option<String>,
    pub master: Option<String>,
}

impl Credentials {
    pub async fn load(&self) -> anyhow::Result<Config> {
        let master = self.master.as_deref().map(|url| server_url(url).with_context(|| format!("bad --master={url}")));
        match (&self.kubeconfig, master.transpose()?) {
            (Some(path), master) => {
                let mut config = self
                    .select(Kubeconfig::read_from(path))
                    .await
                    .with_context(|| format!("cannot use the kubeconfig {path}"))?;
                config.cluster_url = master.unwrap_or(config.cluster_url);
                Ok(config)
            }
            (None, Some(master)) => Ok(Config::new(master)),
            (None, None) => Config::incluster().context("no --kubeconfig was given, and this is not a pod"),
        }
    }

    /// Without a path, looks where kubectl does: in `$KUBECONFIG`, in the home folder, and last at the pod's account.
    pub async fn load_as_kubectl(&self) -> anyhow::Result<Config> {
        let at_home = std::env::home_dir().is_some_and(|home| home.join(".kube/config").exists());
        let is_named = std::env::var_os("KUBECONFIG").is_some_and(|paths| !paths.is_empty());
        if self.kubeconfig.is_none() && (is_named || at_home) {
            return self.select(Kubeconfig::read()).await.context("cannot use the default kubeconfig");
        }
        self.load().await
    }

    async fn select(&self, file: Result<Kubeconfig, KubeconfigError>) -> anyhow::Result<Config> {
        let mut file = file.map_err(|error| match error {
            // The parser goes on to quote the file, tokens included.
            KubeconfigError::Parse(_) => anyhow!("{}", error.to_string().lines().next().unwrap_or_default()),
            other => other.into(),
        })?;
        for server in file.clusters.iter_mut().filter_map(|named| named.cluster.as_mut()?.server.as_mut()) {
            if let Ok(url) = server_url(server) {
                *server = url.to_string();
            }
        }
        let options = KubeConfigOptions { context: self.context.clone(), ..Default::default() };
        let config = Config::from_custom_kubeconfig(file, &options).await?;
        server_url(&config.cluster_url.to_string())?;
        Ok(config)
    }
}

/// As client-go does, takes a bare `host:port`.
fn server_url(text: &str) -> anyhow::Result<http::Uri> {
    let url: http::Uri = if text.contains("://") { text.parse() } else { format!("https://{text}").parse() }?;
    ensure!(matches!(url.scheme_str(), Some("http" | "https")), "the server's URL must be http or https");
    Ok(url)
}
