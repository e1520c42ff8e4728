//! Reads kubeconfig files by client-go's rules.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, anyhow, bail, ensure};
use base64::{Engine, engine::general_purpose::STANDARD as BASE64};
use http::{HeaderMap, HeaderName, Uri};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;

use super::{
    credentials::{Config, Login, authorization, server_url},
    plugin::Plugin,
    tls::{Pem, Tls},
    token_file::TokenFile,
    yaml::{self, Fields},
};

/// A part of a file. The paths in it start from the file's folder.
#[derive(Clone, Copy)]
struct Section<'a> {
    fields: &'a Value,
    folder: &'a Path,
}

/// Among several files, the first to define a name wins.
pub fn load(paths: &[PathBuf], context: Option<&str>, master: Option<Uri>) -> anyhow::Result<Config> {
    let mut documents = Vec::new();
    for path in paths {
        let read = fs::read(path).map_err(anyhow::Error::from).and_then(|bytes| yaml::documents(&bytes));
        let read = if paths.len() > 1 { read.with_context(|| path.display().to_string()) } else { read };
        let folder = std::path::absolute(path)?.with_file_name("");
        documents.extend(read?.into_iter().map(|fields| (fields, folder.clone())));
    }
    let files: Vec<_> = documents.iter().map(|(fields, folder)| Section { fields, folder }).collect();
    ensure!(files.iter().all(|file| file.fields.is_object() || file.fields.is_null()), "it is not a mapping");

    let current = files.iter().find_map(|file| file.fields.text("current-context").transpose()).transpose()?;
    let context = context.map(String::from).or(current).context("it has no current-context")?;
    let context = find(&files, "context", &context)?.with_context(|| format!("it has no context {context:?}"))?.fields;
    let (cluster, user) = (context.text("cluster")?.unwrap_or_default(), context.text("user")?.unwrap_or_default());
    let cluster = find(&files, "cluster", &cluster)?.with_context(|| format!("it has no cluster {cluster:?}"))?;
    let user = find(&files, "user", &user)?.unwrap_or(Section { fields: &Value::Null, ..cluster });

    let server = match master {
        Some(master) => master,
        None => {
            server_url(&cluster.fields.text("server")?.context("the cluster has no server")?).context("bad server")?
        }
    };
    let identity = match (user.pem("client-certificate")?, user.pem("client-key")?) {
        (Some(certificate), Some(key)) => Some([certificate, key]),
        (Some(_), None) => bail!("a client-certificate needs a client-key"),
        (None, _) => None,
    };
    let tls = Tls {
        authority: cluster.pem("certificate-authority")?,
        trusts_anyone: cluster.fields.is_on("insecure-skip-tls-verify")?,
        server_name: cluster.fields.text("tls-server-name")?,
        identity,
    };
    let login = login(user, cluster, &tls)?;
    Ok(Config { server, proxy: cluster.fields.text("proxy-url")?, tls, login, headers: impersonation(user.fields)? })
}

fn find<'a>(files: &[Section<'a>], kind: &str, name: &str) -> anyhow::Result<Option<Section<'a>>> {
    for file in files {
        for entry in file.fields.list(&format!("{kind}s"))? {
            if entry.text("name")?.unwrap_or_default() == name {
                return Ok(Some(Section { fields: entry.mapping(kind)?, ..*file }));
            }
        }
    }
    Ok(None)
}

impl Section<'_> {
    fn path(self, key: &str) -> anyhow::Result<Option<PathBuf>> {
        Ok(self.fields.text(key)?.map(|path| self.folder.join(path)))
    }

    fn pem(self, key: &str) -> anyhow::Result<Option<Pem>> {
        let Some(data) = self.fields.text(&format!("{key}-data"))? else { return Ok(self.path(key)?.map(Pem::File)) };
        let data = BASE64.decode(data.split_whitespace().collect::<String>());
        Ok(Some(Pem::Data(data.map_err(|_| anyhow!("{key}-data is not base64"))?)))
    }
}

fn login(user: Section, cluster: Section, tls: &Tls) -> anyhow::Result<Login> {
    let fields = user.fields;
    match (user.path("tokenFile")?.map(TokenFile::open), fields.text("token")?) {
        (Some(Ok(file)), _) => return Ok(Login::File(file)),
        (_, Some(token)) => return authorization("Bearer", &token).map(Login::Header),
        (Some(Err(error)), None) => return Err(error),
        (None, None) => {}
    }
    if let Some(name) = fields.text("username")? {
        let pair = format!("{name}:{}", fields.text("password")?.unwrap_or_default());
        return authorization("Basic", &BASE64.encode(pair)).map(Login::Header);
    }
    if let Some(name) = fields.mapping("auth-provider")?.text("name")? {
        let token = fields["auth-provider"]["config"].text("id-token")?;
        let token = token.with_context(|| format!("the auth-provider {name} is not supported; use an exec plugin"))?;
        return authorization("Bearer", &token).map(Login::Header);
    }
    if fields.mapping("exec")?.is_null() || tls.identity.is_some() {
        return Ok(Login::None);
    }
    Plugin::new(&fields["exec"], user.folder, cluster.fields, tls).map(Login::Plugin)
}

fn impersonation(user: &Value) -> anyhow::Result<HeaderMap> {
    let mut wanted = vec![
        ("user".to_owned(), Vec::from_iter(user.text("as")?)),
        ("uid".to_owned(), Vec::from_iter(user.text("as-uid")?)),
        ("group".to_owned(), user.texts("as-groups")?),
    ];
    let extra = user.mapping("as-user-extra")?;
    for key in extra.as_object().into_iter().flat_map(serde_json::Map::keys) {
        wanted.push((format!("extra-{}", utf8_percent_encode(key, NON_ALPHANUMERIC)), extra.texts(key)?));
    }
    let mut headers = HeaderMap::new();
    for (name, values) in wanted {
        let name = HeaderName::try_from(format!("impersonate-{name}"))?;
        for value in values {
            headers.try_append(&name, value.try_into().with_context(|| format!("bad value for {name}"))?)?;
        }
    }
    Ok(headers)
}

#[cfg(test)]
mod tests {
    use super::*;

    const HEAD: &str = "current-context: x\ncontexts: [{name: x, context: {cluster: c, user: u}}]\n";
    const CLUSTER: &str = "clusters: [{name: c, cluster: {server: 'host:1'}}]\n";

    fn read(files: &[&str]) -> anyhow::Result<Config> {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("token"), "from-file\n").unwrap();
        let paths: Vec<_> = (0..files.len()).map(|number| folder.path().join(number.to_string())).collect();
        paths.iter().zip(files).for_each(|(path, text)| fs::write(path, text).unwrap());
        load(&paths, None, None)
    }

    fn as_user(user: &str) -> anyhow::Result<Config> {
        read(&[&format!("{HEAD}{CLUSTER}users: [{{name: u, user: {user}}}]")])
    }

    #[test]
    fn a_user_logs_in_by_the_first_means_that_it_has() {
        for (user, expected) in [
            ("{}", "none"),
            ("{token: 123, exec: {command: x}}", "Bearer 123"),
            ("{token: inline, tokenFile: token}", "Bearer from-file"),
            ("{token: inline, tokenFile: absent}", "Bearer inline"),
            ("{token: '', username: a, password: b}", "Basic YTpi"),
            ("{auth-provider: {name: oidc, config: {id-token: t}}}", "Bearer t"),
            ("{exec: {command: x, apiVersion: v}}", "plugin"),
            ("{exec: {command: x}, client-certificate: c, client-key: k}", "none"),
        ] {
            let header = match as_user(user).unwrap().login {
                Login::None => "none".try_into().unwrap(),
                Login::Plugin(_) => "plugin".try_into().unwrap(),
                Login::Header(header) => header,
                Login::File(file) => file.header(),
            };
            assert_eq!(header, expected, "{user}");
        }
    }

    #[test]
    fn a_mistake_is_named() {
        for (outcome, cause) in [
            (read(&[""]), "no current-context"),
            (read(&["just words"]), "not a mapping"),
            (read(&["current-context: y"]), "no context \"y\""),
            (read(&[HEAD]), "no cluster \"c\""),
            (read(&[HEAD, "clusters: {name: c}"]), "clusters must be a list"),
            (read(&[HEAD, &CLUSTER.replace("host", "ftp://host")]), "http or https"),
            (as_user("[]"), "user must be a mapping"),
            (as_user("{tokenFile: absent}"), "cannot read the token"),
            (as_user("{token: [a]}"), "token must be text"),
            (as_user("{client-certificate: c}"), "needs a client-key"),
            (as_user("{client-key-data: '!'}"), "client-key-data is not base64"),
            (as_user("{auth-provider: {name: gcp}}"), "use an exec plugin"),
            (as_user("{exec: {}}"), "no command"),
        ] {
            let error = format!("{:#}", outcome.err().unwrap());
            assert!(error.contains(cause), "{error}");
        }
    }

    #[test]
    fn the_first_file_to_define_a_name_wins() {
        let config = read(&["current-context: ''", CLUSTER, &CLUSTER.replace("host", "later"), HEAD]).unwrap();
        assert_eq!(config.server, "https://host:1/");
    }

    #[test]
    fn impersonation_becomes_headers() {
        let headers = as_user("{as: a, as-groups: [g, h], as-user-extra: {x/y: [z]}}").unwrap().headers;
        let shown: Vec<_> = headers.iter().map(|(name, value)| format!("{name}={}", value.to_str().unwrap())).collect();
        assert_eq!(shown, ["user=a", "group=g", "group=h", "extra-x%2fy=z"].map(|it| format!("impersonate-{it}")));
    }
}
