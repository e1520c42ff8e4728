//! Lets rustls present an X.509 version 1 client certificate, which `openssl x509 -req` makes and Go accepts.
//!
//! rustls parses our certificate only to compare it with our public key, and skips that for a key that hides it.

use std::sync::Arc;

use rustls::{
    SignatureAlgorithm, SignatureScheme,
    crypto::{CryptoProvider, KeyProvider, aws_lc_rs},
    pki_types::PrivateKeyDer,
    sign::{Signer, SigningKey},
};

/// kube builds its TLS settings on the process's default provider.
pub fn install_provider() {
    // This fails only when an earlier login has installed it.
    let _ = CryptoProvider { key_provider: &Loader, ..aws_lc_rs::default_provider() }.install_default();
}

#[derive(Debug)]
struct Loader;

impl KeyProvider for Loader {
    fn load_private_key(&self, key: PrivateKeyDer<'static>) -> Result<Arc<dyn SigningKey>, rustls::Error> {
        Ok(Arc::new(WithoutPublicKey(aws_lc_rs::sign::any_supported_type(&key)?)))
    }
}

#[derive(Debug)]
struct WithoutPublicKey(Arc<dyn SigningKey>);

impl SigningKey for WithoutPublicKey {
    fn choose_scheme(&self, offered: &[SignatureScheme]) -> Option<Box<dyn Signer>> {
        self.0.choose_scheme(offered)
    }

    fn algorithm(&self) -> SignatureAlgorithm {
        self.0.algorithm()
    }
}
