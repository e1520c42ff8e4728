//! Has kube read kubeconfig files, and settles the points on which kube takes them otherwise than kubectl.

use std::{
    io::IsTerminal,
    path::{self, PathBuf},
};

use anyhow::{Context, ensure};
use http::Uri;
use kube::{
    Config,
    config::{AuthInfo, Cluster, ExecInteractiveMode, Kubeconfig},
};
use secrecy::ExposeSecret;

use super::errors;

/// Among several files, the first to define a name wins.
pub fn load(paths: &[PathBuf], context: Option<&str>, master: Option<&str>) -> anyhow::Result<Config> {
    let mut merged = Kubeconfig { current_context: context.map(String::from), ..Kubeconfig::default() };
    for path in paths {
        let file = Kubeconfig::read_from(path::absolute(path)?).map_err(|error| errors::of_kubeconfig(error, path))?;
        merged = merged.merge(file)?;
        merged.current_context.take_if(|name| name.is_empty());
    }

    let name = merged.current_context.as_ref().context("it has no current-context")?;
    let context = merged.contexts.iter().find(|it| it.name == *name).and_then(|it| it.context.as_ref());
    let context = context.with_context(|| format!("it has no context {name:?}"))?;
    let cluster = merged.clusters.iter_mut().find(|it| it.name == context.cluster);
    let cluster = cluster.with_context(|| format!("it has no cluster {:?}", context.cluster))?;
    let cluster = cluster.cluster.get_or_insert_default();
    let user = merged.auth_infos.iter_mut().find(|it| Some(&it.name) == context.user.as_ref());
    let mut anonymous = AuthInfo::default();
    let user = user.and_then(|it| it.auth_info.as_mut()).unwrap_or(&mut anonymous);
    drop_empty_values(cluster, user);
    choose_login(user)?;

    let server = master.or(cluster.server.as_deref()).context("the cluster has no server")?;
    let uses_tls = cluster.certificate_authority.is_some()
        || cluster.certificate_authority_data.is_some()
        || cluster.insecure_skip_tls_verify == Some(true)
        || has_certificate(user);
    let url = server_url(server, uses_tls).context(if master.is_some() { "bad --master" } else { "bad server" })?;
    if !uses_tls && !server.contains("://") {
        tracing::warn!(%url, "The server has no scheme and no certificate authority, so it gets http and no credentials");
        (user.token, user.token_file, user.username, user.exec) = (None, None, None, None);
    }
    cluster.server = Some(url.to_string());
    if cluster.insecure_skip_tls_verify == Some(true) {
        (cluster.certificate_authority, cluster.certificate_authority_data) = (None, None);
    }

    // kube falls back on `$HTTPS_PROXY` without regard to `$NO_PROXY`, so only the cluster's own proxy is kept.
    let has_proxy = cluster.proxy_url.is_some();
    let mut config = Config::try_from(merged)?;
    config.proxy_url.take_if(|_| !has_proxy);
    Ok(config)
}

/// As in client-go, a bare `host:port` is https only if there are settings for TLS.
pub fn server_url(text: &str, uses_tls: bool) -> anyhow::Result<Uri> {
    let scheme = if uses_tls { "https" } else { "http" };
    let url: Uri = if text.contains("://") { text.parse() } else { format!("{scheme}://{text}").parse() }?;
    ensure!(matches!(url.scheme_str(), Some("http" | "https")), "the server's URL must be http or https");
    Ok(url)
}

/// Go takes an empty string as absent, and skips line breaks in base64.
fn drop_empty_values(cluster: &mut Cluster, user: &mut AuthInfo) {
    for data in [&mut cluster.certificate_authority_data, &mut user.client_certificate_data].into_iter().flatten() {
        *data = data.split_whitespace().collect();
    }
    if let Some(key) = &mut user.client_key_data {
        *key = key.expose_secret().split_whitespace().collect::<String>().into();
    }
    for text in [
        &mut cluster.server,
        &mut cluster.certificate_authority_data,
        &mut cluster.proxy_url,
        &mut cluster.tls_server_name,
        &mut user.client_certificate_data,
        &mut user.username,
        &mut user.impersonate,
        &mut user.impersonate_uid,
    ] {
        text.take_if(|text| text.is_empty());
    }
    for secret in [&mut user.token, &mut user.client_key_data] {
        secret.take_if(|secret| secret.expose_secret().is_empty());
    }
    // kube has joined each path to the kubeconfig's folder, so an empty one now ends in a separator.
    for file in
        [&mut cluster.certificate_authority, &mut user.client_certificate, &mut user.client_key, &mut user.token_file]
    {
        file.take_if(|file| file.ends_with(path::is_separator));
    }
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
    if let Some(exec) = &mut user.exec {
        ensure!(exec.command.as_ref().is_some_and(|it| !it.is_empty()), "the exec plugin has no command");
        ensure!(exec.api_version.as_ref().is_some_and(|it| !it.is_empty()), "the exec plugin has no apiVersion");
        if !std::io::stdin().is_terminal() {
            exec.interactive_mode = Some(ExecInteractiveMode::Never);
        }
    }
    Ok(())
}

fn has_certificate(user: &AuthInfo) -> bool {
    user.client_certificate.is_some() || user.client_certificate_data.is_some()
}
