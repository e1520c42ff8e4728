//! Chooses the proxy for the API server, as Go does.

use std::net::IpAddr;

use anyhow::{Context, ensure};
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use kube::Config;

/// The kubeconfig's proxy, or else the environment's, which never applies to loopback.
pub fn choose(config: &Config, environment: impl Fn(&str) -> Option<String>) -> anyhow::Result<Option<Intercept>> {
    let server = &config.cluster_url;
    let variable = |name: &str| {
        [name, &name.to_lowercase()].into_iter().filter_map(&environment).find(|it| !it.is_empty()).unwrap_or_default()
    };
    let host = server.host().unwrap_or_default().trim_matches(['[', ']']);
    let is_loopback = host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback());

    // The matcher knows no ports, and its star covers no addresses.
    let port = format!(":{}", server.port_u16().unwrap_or(if server.scheme_str() == Some("http") { 80 } else { 443 }));
    let exempt = variable("NO_PROXY");
    let exempt: Vec<_> =
        exempt.split(',').map(|entry| entry.trim().trim_end_matches(&port).trim_matches(['[', ']'])).collect();

    let proxy = match &config.proxy_url {
        Some(url) => Some(Matcher::builder().all(url.to_string()).build().intercept(server).context("bad proxy-url")?),
        None if is_loopback || exempt.contains(&"*") => None,
        None => {
            let matcher = Matcher::builder().http(variable("HTTP_PROXY")).https(variable("HTTPS_PROXY"));
            matcher.no(exempt.join(",").replace("*.", ".")).build().intercept(server)
        }
    };
    let scheme = proxy.as_ref().and_then(|proxy| proxy.uri().scheme_str()).unwrap_or("http");
    ensure!(scheme == "http", "the proxy for the API server must be http, not {scheme}");
    Ok(proxy)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_environment_is_read_as_go_reads_it() {
        for (server, environment, expected) in [
            ("10.0.0.1", "HTTPS_PROXY=p:1", Some(true)),
            ("10.0.0.1", "https_proxy=http://p:1 NO_PROXY=10.0.0.1:8443", Some(true)),
            ("10.0.0.1", "HTTP_PROXY=p:1 ALL_PROXY=socks5://p:1", Some(false)),
            ("10.0.0.1", "HTTPS_PROXY=p:1 NO_PROXY=*", Some(false)),
            ("10.0.0.1", "HTTPS_PROXY=p:1 no_proxy=a,10.0.0.1:443", Some(false)),
            ("10.0.0.1", "HTTPS_PROXY=p:1 NO_PROXY=10.0.0.0/8", Some(false)),
            ("[fd00::1]", "HTTPS_PROXY=p:1 NO_PROXY=[fd00::1]:443", Some(false)),
            ("api.test", "HTTPS_PROXY=p:1 NO_PROXY=*.test", Some(false)),
            ("127.0.0.1", "HTTPS_PROXY=p:1", Some(false)),
            ("10.0.0.1", "HTTPS_PROXY=socks5://p:1", None),
        ] {
            let config = Config::new(format!("https://{server}").parse().unwrap());
            let variable = |name: &str| {
                environment.split(' ').find_map(|pair| Some(pair.strip_prefix(name)?.strip_prefix('=')?.into()))
            };
            assert_eq!(choose(&config, variable).ok().map(|proxy| proxy.is_some()), expected, "{server} {environment}");
        }
    }
}
