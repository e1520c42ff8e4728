//! Where the API server is, and who we are to it.

use std::{env, path::PathBuf};

use anyhow::{Context, ensure};
use http::{HeaderMap, HeaderValue, Uri};

use super::{
    kubeconfig,
    plugin::Plugin,
    tls::{Pem, Tls},
    token_file::TokenFile,
};

const ACCOUNT_FOLDER: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

#[derive(Default)]
pub struct Credentials {
    pub kubeconfig: Option<String>,
    pub context: Option<String>,
    pub master: Option<String>,
}

/// All that a connection needs. It has no `Debug`, because it holds secrets.
#[derive(Default)]
pub struct Config {
    pub(super) server: Uri,
    pub(super) proxy: Option<String>,
    pub(super) tls: Tls,
    pub(super) login: Login,
    /// Whom to impersonate.
    pub(super) headers: HeaderMap,
}

#[derive(Default)]
pub enum Login {
    /// A client certificate may still name us.
    #[default]
    None,
    Header(HeaderValue),
    File(TokenFile),
    Plugin(Plugin),
}

impl Credentials {
    pub fn load(&self) -> anyhow::Result<Config> {
        let master = self.master.as_deref().map(|url| server_url(url).with_context(|| format!("bad --master={url}")));
        match (&self.kubeconfig, master.transpose()?) {
            (Some(path), master) => kubeconfig::load(&[path.into()], self.context.as_deref(), master)
                .with_context(|| format!("cannot use the kubeconfig {path}")),
            (None, Some(server)) => Ok(Config { server, ..Config::default() }),
            (None, None) => in_pod().context("no --kubeconfig was given, and the pod's account cannot be used"),
        }
    }

    /// Without a path, looks where kubectl does: in `$KUBECONFIG`, in the home folder, and last at the pod's account.
    pub fn load_as_kubectl(&self) -> anyhow::Result<Config> {
        let named = env::var_os("KUBECONFIG").filter(|paths| !paths.is_empty());
        let mut paths: Vec<PathBuf> = match &named {
            Some(paths) => env::split_paths(paths).collect(),
            None => env::home_dir().map(|home| home.join(".kube/config")).into_iter().collect(),
        };
        paths.retain(|path| path.exists());
        if self.kubeconfig.is_some() || (paths.is_empty() && named.is_none()) {
            return self.load();
        }
        ensure!(!paths.is_empty(), "no file in KUBECONFIG={} exists", named.unwrap_or_default().display());
        kubeconfig::load(&paths, self.context.as_deref(), None).context("cannot use the default kubeconfig")
    }
}

fn in_pod() -> anyhow::Result<Config> {
    let variable =
        |name| env::var(name).ok().filter(|it| !it.is_empty()).with_context(|| format!("${name} is not set"));
    let (host, port) = (variable("KUBERNETES_SERVICE_HOST")?, variable("KUBERNETES_SERVICE_PORT")?);
    let address = if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") };
    let folder = PathBuf::from(ACCOUNT_FOLDER);
    Ok(Config {
        server: server_url(&address).with_context(|| format!("bad address {address}"))?,
        tls: Tls { authority: Some(Pem::File(folder.join("ca.crt"))), ..Tls::default() },
        login: Login::File(TokenFile::open(folder.join("token"))?),
        ..Config::default()
    })
}

/// As client-go does, takes a bare `host:port`.
pub fn server_url(text: &str) -> anyhow::Result<Uri> {
    let url: Uri = if text.contains("://") { text.parse() } else { format!("https://{text}").parse() }?;
    ensure!(matches!(url.scheme_str(), Some("http" | "https")), "the server's URL must be http or https");
    Ok(url)
}

/// The value of an `Authorization` header.
pub fn authorization(scheme: &str, secret: &str) -> anyhow::Result<HeaderValue> {
    ensure!(!secret.trim().is_empty(), "the token is empty");
    let header = HeaderValue::try_from(format!("{scheme} {}", secret.trim()));
    let mut header = header.context("the token has characters that a header cannot hold")?;
    header.set_sensitive(true);
    Ok(header)
}
