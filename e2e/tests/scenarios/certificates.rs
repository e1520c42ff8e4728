//! The certificates of the API server and of its clients: their kinds, and their renewal.

use std::{fs, sync::Arc};

use aws_lc_rs::{
    digest::{self, Digest},
    signature::{ECDSA_P256_SHA256_ASN1_SIGNING, EcdsaKeyPair},
};
use base64::{Engine, engine::general_purpose::STANDARD as BASE64};
use jiff::{SignedDuration, Timestamp};
use outrigger_e2e::process;
use parking_lot::Mutex;
use rcgen::{
    BasicConstraints, Certificate, CertificateParams, DnType, IsCa, Issuer, KeyPair, PublicKeyData, SignatureAlgorithm,
    SigningKey,
};
use rustls::{
    ClientConfig, RootCertStore, ServerConfig,
    crypto::aws_lc_rs::default_provider,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::{TlsAcceptor, TlsConnector};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::{
    credentials::{LISTED, admin_kubeconfig, plugin, preflight_says, replace},
    prelude::*,
};

scenarios! {
    differs: [
        each_kind_of_server_certificate_works_or_is_refused_with_its_reason,
        a_rotated_authority_is_trusted_without_a_restart,
        version_1_client_certificates_from_files_and_from_a_plugin_are_renewed @ Alone,
    ],
}

async fn each_kind_of_server_certificate_works_or_is_refused_with_its_reason(w: &mut World) -> Result<()> {
    let gateway = Gateway::start(w).await?;
    let p256 = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
    let p521 = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P521_SHA512)?;
    let with_sha512 = Issuer::new(authority()?, WithSha512(&p256));
    let (root_p256, root_p521) = (authority()?.self_signed(&p256)?, authority()?.self_signed(&p521)?);
    for (root, leaf, key, outcome) in [
        (&root_p521, server()?.signed_by(&p521, &Issuer::new(authority()?, &p521))?, &p521, LISTED),
        (&root_p256, server()?.signed_by(&p256, &with_sha512)?, &p256, LISTED),
        (&root_p256, root_p256.clone(), &p256, "(CA:TRUE), used as a leaf, which rustls refuses on principle"),
    ] {
        gateway.present(&leaf, key)?;
        fs::write(w.folder.join("ca.crt"), root.pem())?;
        preflight_says(w, &gateway.kubeconfig(admin_kubeconfig(w)?), outcome).await?;
    }
    Ok(())
}

async fn a_rotated_authority_is_trusted_without_a_restart(w: &mut World) -> Result<()> {
    let (gateway, kubeconfig) = (Gateway::start(w).await?, w.kubeconfig(Provisioner).await?);
    let rotate = |w: &World| {
        let key = KeyPair::generate()?;
        replace(&w.folder.join("ca.crt"), &authority()?.self_signed(&key)?.pem())?;
        gateway.present(&server()?.signed_by(&key, &Issuer::new(authority()?, &key))?, &key)
    };
    rotate(w)?;
    fs::write(&kubeconfig, gateway.kubeconfig(serde_json::from_slice(&fs::read(&kubeconfig)?)?))?;
    let _provisioner = w.start(Provisioner, QUICK_RETRIES).await?;
    w.class(json!({})).await?;
    w.bound(&w.claim("before", json!({})).await?).await?;
    rotate(w)?;
    w.bound(&w.claim("after", json!({})).await?).await.map(drop)
}

async fn version_1_client_certificates_from_files_and_from_a_plugin_are_renewed(w: &mut World) -> Result<()> {
    let user = |name: &str| format!("system:serviceaccount:{}:{name}", w.name);
    let (first, second, third) = (version_1(&user("first"))?, version_1(&user("second"))?, version_1(&user("third"))?);
    let trust = async |clients: &[&Identity]| {
        replace(&w.plane.folder.join("client.crt"), &clients.iter().map(|it| &*it.certificate).collect::<String>())?;
        w.plane.restart_api_server().await
    };
    let start = async |user: Value| {
        fs::write(w.kubeconfig(Provisioner).await?, w.plane.kubeconfig(user).to_string())?;
        w.start(Provisioner, QUICK_RETRIES).await
    };
    let creator_of_a_pv = async |claim: &str| {
        w.bound(&w.claim(claim, json!({})).await?).await?;
        let pv = format!("pvc-{}", w.api.object("PersistentVolumeClaim", claim).uid().await?);
        let is_creation = |it: &Value| it["verb"] == "create" && it["objectRef"]["name"] == pv;
        let creation = wait::find("the audit log", async || Ok(w.plane.audit(&w.name)?.into_iter().find(is_creation)));
        anyhow::Ok(text(&creation.await?["user"]["username"]).to_owned())
    };
    w.class(json!({})).await?;

    // The API server stops trusting the certificate in the files, after they were replaced.
    let save = |it: &Identity| replace(&w.folder.join("my.pem"), &format!("{}{}", it.certificate, it.key));
    trust(&[&first]).await?;
    save(&first)?;
    let provisioner = start(json!({"client-certificate": "my.pem", "client-key": "my.pem"})).await?;
    assert_eq!(creator_of_a_pv("a").await?, user("first"));
    save(&second)?;
    trust(&[&second, &third]).await?;
    assert_eq!(creator_of_a_pv("b").await?, user("second"));
    drop(provisioner);

    // The API server trusts both of the plugin's certificates, so only the expiry can bring in the later one.
    let file = w.folder.join("credential");
    let issue = |it: &Identity, expires: Timestamp| {
        let status =
            json!({"clientCertificateData": it.certificate, "clientKeyData": it.key, "expirationTimestamp": expires});
        replace(&file, &json!({"status": status}).to_string())
    };
    issue(&second, Timestamp::now())?;
    let _provisioner = start(plugin(r#"cat "$0""#, &file.to_string_lossy())).await?;
    assert_eq!(creator_of_a_pv("c").await?, user("second"));
    issue(&third, Timestamp::now() + SignedDuration::from_hours(1))?;
    let mut number = 0;
    wait::find("the renewed certificate", async || {
        number += 1;
        Ok((creator_of_a_pv(&format!("d{number}")).await? == user("third")).then_some(()))
    })
    .await
}

fn server() -> Result<CertificateParams> {
    Ok(CertificateParams::new(["127.0.0.1".to_owned()])?)
}

fn authority() -> Result<CertificateParams> {
    let mut params = server()?;
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.distinguished_name.push(DnType::CommonName, "authority");
    Ok(params)
}

/// A P-256 key that signs with SHA-512, which neither rcgen nor aws-lc-rs offers.
struct WithSha512<'a>(&'a KeyPair);

impl PublicKeyData for WithSha512<'_> {
    fn der_bytes(&self) -> &[u8] {
        self.0.der_bytes()
    }

    /// A certificate takes only the digest's name from its issuer's algorithm.
    fn algorithm(&self) -> &'static SignatureAlgorithm {
        &rcgen::PKCS_ECDSA_P521_SHA512
    }
}

impl SigningKey for WithSha512<'_> {
    /// ECDSA cuts a digest to the length of its curve.
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, rcgen::Error> {
        let cut = Digest::import_less_safe(&digest::digest(&digest::SHA512, message).as_ref()[..32], &digest::SHA256);
        let key = EcdsaKeyPair::from_pkcs8(&ECDSA_P256_SHA256_ASN1_SIGNING, self.0.serialized_der()).unwrap();
        Ok(key.sign_digest(&cut.unwrap()).unwrap().as_ref().to_vec())
    }
}

/// A client's certificate and key, in PEM.
struct Identity {
    certificate: String,
    key: String,
}

/// A self-signed X.509 version 1 certificate, which rcgen cannot write, for an administrator that the audit log shows.
fn version_1(user: &str) -> Result<Identity> {
    fn der(tag: u8, parts: &[&[u8]]) -> Vec<u8> {
        let body = parts.concat();
        let length = match u16::try_from(body.len()).unwrap().to_be_bytes() {
            [0, low @ ..0x80] => vec![low],
            [0, low] => vec![0x81, low],
            [high, low] => vec![0x82, high, low],
        };
        [vec![tag], length, body].concat()
    }
    let sequence = |parts: &[&[u8]]| der(0x30, parts);
    let attribute =
        |id, value: &str| der(0x31, &[&sequence(&[&der(6, &[&[0x55, 4, id]]), &der(12, &[value.as_bytes()])])]);
    let (group, common_name) = (10, 3);
    let name = sequence(&[
        &attribute(group, "system:masters"),
        &attribute(group, "system:serviceaccounts"),
        &attribute(common_name, user),
    ]);
    let ecdsa_with_sha256 = sequence(&[&der(6, &[&[0x2a, 0x86, 0x48, 0xce, 0x3d, 4, 3, 2]])]);
    let validity = sequence(&[&der(23, &[b"200101000000Z"]), &der(24, &[b"29990101000000Z"])]);
    let (serial, key) = (der(2, &[&[1]]), KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?);
    let signed = sequence(&[&serial, &ecdsa_with_sha256, &name, &validity, &name, &key.subject_public_key_info()]);
    let encoded = BASE64.encode(sequence(&[&signed, &ecdsa_with_sha256, &der(3, &[&[0], &key.sign(&signed)?])]));
    let certificate = format!("-----BEGIN CERTIFICATE-----\n{encoded}\n-----END CERTIFICATE-----\n");
    Ok(Identity { certificate, key: key.serialize_pem() })
}

/// Stands before the API server with a certificate of the scenario's choice, and passes its HTTP/2 on.
struct Gateway {
    url: String,
    current: Arc<Mutex<Option<Presented>>>,
}

struct Presented {
    acceptor: TlsAcceptor,
    /// Ends the connections that were made with this certificate.
    connections: DropGuard,
}

impl Gateway {
    async fn start(w: &World) -> Result<Self> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(CertificateDer::pem_file_iter(w.plane.folder.join("apiserver.crt"))?.flatten());
        let builder = ClientConfig::builder_with_provider(default_provider().into());
        let mut client =
            builder.with_safe_default_protocol_versions()?.with_root_certificates(roots).with_no_client_auth();
        client.alpn_protocols = vec![b"h2".into()];
        let connector = TlsConnector::from(Arc::new(client));
        let server = text(&admin_kubeconfig(w)?["clusters"][0]["cluster"]["server"]).replace("https://", "");

        let listener = TcpListener::bind(("127.0.0.1", process::free_port()?)).await?;
        let this = Self { url: format!("https://{}", listener.local_addr()?), current: Arc::default() };
        let current = this.current.clone();
        tokio::spawn(async move {
            while let Ok((near, _)) = listener.accept().await {
                let Some(presented) = &*current.lock() else { continue };
                let (accept, connector, server) = (presented.acceptor.accept(near), connector.clone(), server.clone());
                tokio::spawn(presented.connections.token().clone().run_until_cancelled_owned(async move {
                    let mut near = accept.await?;
                    let mut far = connector.connect("127.0.0.1".try_into()?, TcpStream::connect(server).await?).await?;
                    anyhow::Ok(tokio::io::copy_bidirectional(&mut near, &mut far).await?)
                }));
            }
        });
        Ok(this)
    }

    /// Changes the certificate, and cuts the connections that are open.
    fn present(&self, certificate: &Certificate, key: &KeyPair) -> Result<()> {
        let (chain, key) = (vec![certificate.der().clone()], PrivateKeyDer::Pkcs8(key.serialize_der().into()));
        let builder = ServerConfig::builder_with_provider(default_provider().into());
        let mut config =
            builder.with_safe_default_protocol_versions()?.with_no_client_auth().with_single_cert(chain, key)?;
        config.alpn_protocols = vec![b"h2".into()];
        let connections = CancellationToken::new().drop_guard();
        *self.current.lock() = Some(Presented { acceptor: Arc::new(config).into(), connections });
        Ok(())
    }

    /// Points `config` here, with the authority in the file `ca.crt` beside it.
    fn kubeconfig(&self, mut config: Value) -> String {
        config["clusters"][0]["cluster"] = json!({"server": self.url, "certificate-authority": "ca.crt"});
        config.to_string()
    }
}
