//! Turns a configuration into clients that are logged in.

use std::fs;

use anyhow::{Context, anyhow, ensure};
use http::HeaderValue;
use jiff::{SignedDuration, Timestamp};
use kube::{Client, Config, client::ConfigExt, config::AuthInfo};
use rustls::RootCertStore;
use secrecy::ExposeSecret;
use tower::{BoxError, ServiceBuilder};

use super::{connector, errors, exec, keys};

/// Three clients that share their credentials, and have a connection each.
#[derive(Clone)]
pub struct Login {
    pub requests: Client,
    pub watches: Client,
    pub lease: Client,
    /// When to log in again, for credentials that kube does not renew by itself.
    pub expires: Option<Timestamp>,
}

impl Login {
    /// Reads files and runs the exec plugin, so it blocks.
    pub fn new(mut config: Config) -> anyhow::Result<Self> {
        keys::install_provider();
        check_authority(&mut config)?;
        let plugin = config.auth_info.exec.take();
        let issued_until = plugin.map(|plugin| exec::log_in(&plugin, &mut config.auth_info)).transpose()?.flatten();
        let expires = check_token(&mut config.auth_info)?.or(issued_until);
        let authorization = config.auth_layer().map_err(|error| errors::of_client(&error))?;
        let tls = config.rustls_client_config().map_err(|error| errors::of_client(&error))?;
        let client = || {
            let service = ServiceBuilder::new()
                .layer(config.base_uri_layer())
                .option_layer(authorization.as_ref())
                .layer(config.extra_headers_layer().map_err(|error| anyhow!("bad impersonation: {error}"))?)
                .map_err(BoxError::from)
                .service(connector::http_client(&config, tls.clone())?);
            anyhow::Ok(Client::new(service, &config.default_namespace))
        };
        Ok(Self { requests: client()?, watches: client()?, lease: client()?, expires })
    }
}

fn check_authority(config: &mut Config) -> anyhow::Result<()> {
    if let Some(certificates) = &mut config.root_cert {
        // As in Go, one damaged certificate does not spoil a bundle.
        certificates.retain(|der| RootCertStore::empty().add(der.as_slice().into()).is_ok());
        ensure!(!certificates.is_empty(), "cannot use the certificate authority: it holds no PEM certificate");
    } else if config.accept_invalid_certs
        || config.root_cert_file.is_some()
        || config.cluster_url.scheme_str() == Some("http")
    {
        // kube would ask for the system's authorities, and fail in an image that has none.
        config.root_cert = Some(Vec::new());
    }
    Ok(())
}

/// Leaves kube only a token that fits a header, and prefers the file's as client-go does. Gives when to read it again.
fn check_token(user: &mut AuthInfo) -> anyhow::Result<Option<Timestamp>> {
    let mut expires = None;
    if let Some(path) = user.token_file.take() {
        let read = fs::read_to_string(&path).map_err(anyhow::Error::from).and_then(|text| Ok((trimmed(&text)?, text)));
        match read {
            Ok((token, text)) if token == text => (user.token, user.token_file) = (None, Some(path)),
            // kube reads the file again each minute, but would keep its line break.
            Ok((token, _)) => {
                user.token = Some(token.into());
                expires = Some(Timestamp::now() + SignedDuration::from_mins(1));
            }
            Err(_) if user.token.is_some() => {}
            Err(error) => return Err(error.context(format!("cannot read the token in {path}"))),
        }
    }
    if let Some(token) = &mut user.token {
        *token = trimmed(token.expose_secret())?.into();
    }
    Ok(expires)
}

fn trimmed(token: &str) -> anyhow::Result<String> {
    let token = token.trim();
    ensure!(!token.is_empty(), "the token is empty");
    HeaderValue::from_str(token).context("the token has characters that a header cannot hold")?;
    Ok(token.into())
}
