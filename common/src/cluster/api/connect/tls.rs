//! The certificates of a connection. Files are read for each, so that a rotation needs no restart.

use std::{path::PathBuf, sync::Arc};

use anyhow::{Context, anyhow, ensure};
use rustls::{
    ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    crypto::{self, WebPkiSupportedAlgorithms},
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
    sign::{CertifiedKey, SingleCertAndKey},
};

pub enum Pem {
    File(PathBuf),
    Data(Vec<u8>),
}

impl Pem {
    pub fn read(&self) -> anyhow::Result<Vec<u8>> {
        match self {
            Self::File(path) => std::fs::read(path).with_context(|| format!("cannot read {}", path.display())),
            Self::Data(data) => Ok(data.clone()),
        }
    }

    fn certificates(&self) -> anyhow::Result<Vec<CertificateDer<'static>>> {
        let found: Vec<_> = CertificateDer::pem_slice_iter(&self.read()?).flatten().collect();
        ensure!(!found.is_empty(), "it holds no PEM certificate");
        Ok(found)
    }
}

#[derive(Default)]
pub struct Tls {
    /// None for the system's.
    pub authority: Option<Pem>,
    pub trusts_anyone: bool,
    pub server_name: Option<String>,
    /// A certificate and its key.
    pub identity: Option<[Pem; 2]>,
}

impl Tls {
    /// `issued` is an identity from a plugin.
    pub fn client(&self, issued: Option<&[Pem; 2]>) -> anyhow::Result<ClientConfig> {
        let provider = Arc::new(crypto::aws_lc_rs::default_provider());
        let builder = ClientConfig::builder_with_provider(provider.clone()).with_safe_default_protocol_versions()?;
        let builder = if self.trusts_anyone {
            let verifier = AnyServer(provider.signature_verification_algorithms);
            builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier))
        } else {
            builder.with_root_certificates(self.roots().context("cannot use the certificate authority")?)
        };
        let Some([certificate, key]) = issued.or(self.identity.as_ref()) else {
            return Ok(builder.with_no_client_auth());
        };
        let chain = certificate.certificates().context("cannot use the client certificate")?;
        // The parser's error can quote the key.
        let key =
            PrivateKeyDer::from_pem_slice(&key.read()?).map_err(|_| anyhow!("the client key is not a PEM key"))?;
        let key = provider.key_provider.load_private_key(key).context("cannot use the client key")?;
        // Unlike `with_client_auth_cert`, this takes the version 1 certificates that Go takes.
        Ok(builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(CertifiedKey::new(chain, key)))))
    }

    fn roots(&self) -> anyhow::Result<RootCertStore> {
        let mut roots = RootCertStore::empty();
        let Some(authority) = &self.authority else {
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
            return Ok(roots);
        };
        ensure!(roots.add_parsable_certificates(authority.certificates()?).0 > 0, "its certificates are damaged");
        Ok(roots)
    }
}

/// For `insecure-skip-tls-verify`.
#[derive(Debug)]
struct AnyServer(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for AnyServer {
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.verify_tls12_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
