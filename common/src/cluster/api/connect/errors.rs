//! Words the errors of kube and rustls. Some of kube's quote a credential, and some of rustls's give only a code.

use std::{
    error::Error,
    io::{self, Write},
    path::Path,
};

use anyhow::anyhow;
use kube::{client::AuthError, config::KubeconfigError};

use crate::text;

/// What rustls refuses in a server's certificate whoever signed it, by the code in rustls's message.
const REFUSED_ON_PRINCIPLE: [(&str, &str); 5] = [
    ("CaUsedAsEndEntity", "is a certificate authority's (CA:TRUE), used as a leaf"),
    ("UnsupportedCertVersion", "is not X.509 version 3"),
    ("UnsupportedCriticalExtension", "has an unknown critical extension"),
    ("UnsupportedSignatureAlgorithm", "is signed with an unsupported algorithm or key, such as SHA-1"),
    ("EndEntityUsedAsCa", "is issued by a certificate that is not an authority"),
];

/// The YAML parser's own message quotes the lines around the mistake.
pub fn of_kubeconfig(error: KubeconfigError, path: &Path) -> anyhow::Error {
    let KubeconfigError::Parse(error) = error else { return anyhow!("{error}") };
    let place = error.location().map(|at| format!(", line {}, column {}", at.line(), at.column())).unwrap_or_default();
    anyhow!("{}{place}: bad YAML, or a key that is repeated, missing or of the wrong type", path.display())
}

/// The error of a login or of a request, as a text that is safe to log.
pub fn of_client(error: &kube::Error) -> anyhow::Error {
    match cause::<AuthError>(error) {
        Some(AuthError::AuthExecRun { cmd, out }) => {
            // kube holds back the stderr of a plugin that is not interactive, which client-go passes through.
            let _ = io::stderr().write_all(&out.stderr);
            return anyhow!("the exec plugin {cmd} ended with {}", out.status);
        }
        Some(AuthError::AuthExecParse(_)) => return anyhow!("the exec plugin did not print an ExecCredential in JSON"),
        Some(AuthError::MalformedTokenExpirationDate(_)) => {
            return anyhow!("the exec plugin printed a bad expirationTimestamp");
        }
        _ => {}
    }
    if let Some(kube::client::RustlsTlsError::InvalidIdentityPem(_)) = cause(error) {
        return anyhow!("the client certificate or its key is not valid PEM");
    }
    let message = text::with_causes(error.source().unwrap_or(error));
    match REFUSED_ON_PRINCIPLE.iter().find(|(code, _)| message.contains(code)) {
        Some((_, flaw)) => anyhow!("{message}: the API server's certificate {flaw}, which rustls refuses on principle"),
        None => anyhow!(message),
    }
}

/// The first error of type `E` among `error` and its causes.
pub fn cause<E: Error + 'static>(error: &kube::Error) -> Option<&E> {
    std::iter::successors(Some(error as &dyn Error), |&error| error.source()).find_map(|error| error.downcast_ref())
}
