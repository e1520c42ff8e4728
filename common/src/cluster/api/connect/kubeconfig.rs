//! Has kube take a kubeconfig's context, and settles the points on which kube does so otherwise than kubectl.

use std::{
    path::{self, Path, PathBuf},
    sync::Once,
};

use anyhow::{Context, ensure};
use http::Uri;
use kube::{
    Config,
    config::{self, AuthInfo, Cluster, Kubeconfig, NamedAuthInfo, NamedCluster, NamedContext},
};
use secrecy::ExposeSecret;

use super::files::Files;

/// Among several files, the first to define a name wins.
pub fn load(paths: &[PathBuf], context: Option<&str>, master: Option<&str>) -> anyhow::Result<Config> {
    let files = Files::read(paths)?;
    let name = context.filter(|name| !name.is_empty()).or(files.current_context());
    let name = name.context("it has no current-context")?;
    let (context, _): (config::Context, _) =
        files.find("context", name)?.with_context(|| format!("it has no context {name:?}"))?;
    let mut cluster = find_cluster(&files, &context.cluster)?;
    let mut user = find_user(&files, context.user.as_deref().unwrap_or_default())?;
    choose_login(&mut user)?;

    let server = master.or(cluster.server.as_deref()).context("the cluster has no server")?;
    let uses_tls = cluster.certificate_authority.is_some()
        || cluster.certificate_authority_data.is_some()
        || cluster.insecure_skip_tls_verify == Some(true)
        || has_certificate(&user);
    let url = server_url(server, uses_tls).context(if master.is_some() { "bad --master" } else { "bad server" })?;
    if !uses_tls && !server.contains("://") {
        static WARNED: Once = Once::new();
        WARNED.call_once(|| {
            tracing::warn!(%url, "The server has no scheme and no certificate authority, so it gets http and no credentials");
        });
        (user.token, user.token_file, user.username, user.exec) = (None, None, None, None);
    }
    cluster.server = Some(url.to_string());
    if cluster.insecure_skip_tls_verify == Some(true) {
        (cluster.certificate_authority, cluster.certificate_authority_data) = (None, None);
    }
    to_config(cluster, user, context.namespace)
}

fn to_config(mut cluster: Cluster, user: AuthInfo, namespace: Option<String>) -> anyhow::Result<Config> {
    // Without a proxy here, kube would parse `$HTTPS_PROXY` and fail on it, even where it does not apply.
    let proxy = cluster.proxy_url.clone();
    cluster.proxy_url.get_or_insert_with(|| "unused".into());
    let context = config::Context { user: Some(String::new()), namespace, ..Default::default() };
    let mut config = Config::try_from(Kubeconfig {
        current_context: Some(String::new()),
        contexts: vec![NamedContext { context: Some(context), ..Default::default() }],
        clusters: vec![NamedCluster { cluster: Some(cluster), ..Default::default() }],
        auth_infos: vec![NamedAuthInfo { auth_info: Some(user), ..Default::default() }],
        ..Default::default()
    })?;
    config.proxy_url.take_if(|_| proxy.is_none());
    if let Some(told_to_plugin) = config.auth_info.exec.as_mut().and_then(|exec| exec.cluster.as_mut()) {
        told_to_plugin.proxy_url = proxy;
    }
    Ok(config)
}

/// As in client-go, a bare `host:port` is https only if there are settings for TLS.
pub fn server_url(text: &str, uses_tls: bool) -> anyhow::Result<Uri> {
    let scheme = if uses_tls { "https" } else { "http" };
    let url: Uri = if text.contains("://") { text.parse() } else { format!("{scheme}://{text}").parse() }?;
    ensure!(matches!(url.scheme_str(), Some("http" | "https")), "the server's URL must be http or https");
    Ok(url)
}

fn find_cluster(files: &Files, name: &str) -> anyhow::Result<Cluster> {
    let (mut cluster, folder): (Cluster, _) =
        files.find("cluster", name)?.with_context(|| format!("it has no cluster {name:?}"))?;
    cluster.certificate_authority.iter_mut().for_each(|path| resolve(path, folder));
    cluster.certificate_authority_data = cluster.certificate_authority_data.as_deref().map(unwrapped);
    Ok(cluster)
}

/// As in client-go, a user that is not defined is anonymous.
fn find_user(files: &Files, name: &str) -> anyhow::Result<AuthInfo> {
    let Some((mut user, folder)) = files.find::<AuthInfo>("user", name)? else { return Ok(AuthInfo::default()) };
    for path in [&mut user.client_certificate, &mut user.client_key, &mut user.token_file].into_iter().flatten() {
        resolve(path, folder);
    }
    // A bare command is looked for in `$PATH`.
    let command = user.exec.as_mut().and_then(|exec| exec.command.as_mut());
    if let Some(path) = command.filter(|command| command.contains(path::is_separator)) {
        resolve(path, folder);
    }
    user.client_certificate_data = user.client_certificate_data.as_deref().map(unwrapped);
    user.client_key_data = user.client_key_data.map(|key| unwrapped(key.expose_secret()).into());
    Ok(user)
}

fn resolve(path: &mut String, folder: &Path) {
    *path = folder.join(&path).to_string_lossy().into();
}

/// Go skips line breaks in base64.
fn unwrapped(base64: &str) -> String {
    base64.split_whitespace().collect()
}

/// Keeps the first of these that the user has: a token, a password, an auth-provider, a certificate, an exec plugin.
fn choose_login(user: &mut AuthInfo) -> anyhow::Result<()> {
    let has_token = user.token.is_some() || user.token_file.is_some();
    user.username.take_if(|_| has_token);
    user.password.get_or_insert_default();
    if let Some(mut provider) = user.auth_provider.take().filter(|_| !has_token && user.username.is_none()) {
        let unsupported = || format!("the auth-provider {:?} is not supported; use an exec plugin", provider.name);
        user.token = Some(provider.config.remove("id-token").with_context(unsupported)?.into());
    }
    if has_certificate(user) {
        ensure!(user.client_key.is_some() || user.client_key_data.is_some(), "a client-certificate needs a client-key");
    } else {
        (user.client_key, user.client_key_data) = (None, None);
    }
    if has_token || user.token.is_some() || user.username.is_some() || has_certificate(user) {
        user.exec = None;
    }
    if let Some(exec) = &user.exec {
        ensure!(exec.command.is_some(), "the exec plugin has no command");
        ensure!(exec.api_version.is_some(), "the exec plugin has no apiVersion");
    }
    Ok(())
}

fn has_certificate(user: &AuthInfo) -> bool {
    user.client_certificate.is_some() || user.client_certificate_data.is_some()
}
