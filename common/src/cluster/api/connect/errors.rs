//! Words the errors of kube and rustls. Some of kube's quote a credential, and some of rustls's give only a code.

use std::error::Error;

use anyhow::anyhow;

use crate::text;

/// What rustls refuses in a server's certificate whoever signed it, by the code in rustls's message.
const REFUSED_ON_PRINCIPLE: [(&str, &str); 5] = [
    ("CaUsedAsEndEntity", "is a certificate authority's (CA:TRUE), used as a leaf"),
    ("UnsupportedCertVersion", "is not X.509 version 3"),
    ("UnsupportedCriticalExtension", "has an unknown critical extension"),
    ("UnsupportedSignatureAlgorithm", "is signed with an unsupported algorithm or key, such as SHA-1"),
    ("EndEntityUsedAsCa", "is issued by a certificate that is not an authority"),
];

/// The error of a login or of a request, as a text that is safe to log.
pub fn of_client(error: &kube::Error) -> anyhow::Error {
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
