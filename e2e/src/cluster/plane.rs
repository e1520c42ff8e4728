//! etcd, the API server and the controller manager.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use base64::{Engine, engine::general_purpose::STANDARD as BASE64};
use http::Method;
use kube::config::{KubeConfigOptions, Kubeconfig};
use rcgen::{CertificateParams, DnType, KeyPair};
use serde_json::{Value, json};

use super::{service::Service, tools};
use crate::{
    api::Api,
    process::{self, Process, Signal},
    wait,
};

/// Those that storage needs. The node controllers would remove the scenarios' imaginary nodes and their pods.
const CONTROLLERS: &str = "persistentvolume-binder,persistentvolume-expander,attachdetach,pv-protection,pvc-protection,\
    serviceaccount,root-ca-cert-publisher,namespace";
const NODE_CONTROLLERS: &str = "nodelifecycle,deployment,replicaset,daemonset,job,garbagecollector";

const SERVER_FLAGS: &[&str] = &[
    "--cert-dir=.",
    "--service-cluster-ip-range=10.96.0.0/24",
    "--service-account-key-file=accounts.pub",
    "--service-account-signing-key-file=accounts.key",
    "--service-account-issuer=https://outrigger.test",
    "--token-auth-file=tokens.csv",
    "--client-ca-file=client.crt",
    "--authorization-mode=RBAC",
    "--allow-privileged",
    "--kubelet-preferred-address-types=InternalIP",
    "--audit-policy-file=audit-policy.json",
    "--audit-log-path=audit.jsonl",
    "--audit-log-maxsize=4000",
    "--feature-gates=CrossNamespaceVolumeDataSource=true",
];

const MANAGER_FLAGS: &[&str] = &[
    "--kubeconfig=admin.kubeconfig",
    "--leader-elect=false",
    "--secure-port=0",
    "--root-ca-file=apiserver.crt",
    "--kube-api-qps=1000",
    "--kube-api-burst=1000",
    "--pvclaimbinder-sync-period=5s",
    "--flex-volume-plugin-dir=flex",
];

/// How a control plane differs from the usual one.
#[derive(Clone, Copy, Default)]
pub struct PlaneOptions {
    /// A pinned version of Kubernetes.
    pub kubernetes: Option<&'static str>,
    /// A pinned version of etcd.
    pub etcd: Option<&'static str>,
    /// More flags for the API server, separated by spaces.
    pub flags: &'static str,
}

pub struct Plane {
    pub api: Api,
    pub folder: PathBuf,
    pub admin_kubeconfig: PathBuf,
    /// The 34 of Kubernetes 1.34.
    pub minor_version: u32,
    url: String,
    etcd_url: String,
    api_server: Service,
    manager: Service,
    etcd: Service,
}

/// A copy of etcd's data.
pub struct Backup(PathBuf);

impl Plane {
    pub async fn on_loopback() -> Result<Self> {
        Self::with_options(PlaneOptions::default()).await
    }

    pub async fn with_options(options: PlaneOptions) -> Result<Self> {
        Self::start("127.0.0.1", process::free_port()?, options, false).await
    }

    pub(super) async fn for_node(address: &str) -> Result<Self> {
        Self::start(address, 443, PlaneOptions::default(), true).await
    }

    async fn start(address: &str, port: u16, options: PlaneOptions, has_node: bool) -> Result<Self> {
        let (folder, token) = (process::scratch()?, format!("{:032x}", fastrand::u128(..)));
        write_secrets(&folder, &token)?;
        let minor_version = minor_version(&mut program("kube-apiserver", options.kubernetes)?)?;

        let etcd_url = format!("http://127.0.0.1:{}", process::free_port()?);
        let mut etcd = program("etcd", options.etcd)?;
        etcd.args(["--data-dir=etcd", "--unsafe-no-fsync", "--quota-backend-bytes=8000000000"]);
        etcd.arg(format!("--listen-peer-urls=http://127.0.0.1:{}", process::free_port()?));
        etcd.args(["--listen-client-urls", &etcd_url, "--advertise-client-urls", &etcd_url]);
        let etcd = Service::start(etcd, &folder)?;

        let mut server = program("kube-apiserver", options.kubernetes)?;
        server.args(["--etcd-servers", &etcd_url, "--bind-address", address, "--advertise-address", address]);
        server.arg(format!("--secure-port={port}")).args(SERVER_FLAGS);
        if !has_node {
            server.arg("--endpoint-reconciler-type=none");
        }
        if minor_version >= 33 {
            server.arg("--feature-gates=MutableCSINodeAllocatableCount=true");
        }
        server.args(options.flags.split_whitespace());
        let api_server = Service::start(server, &folder)?;

        let (url, admin_kubeconfig) = (format!("https://{address}:{port}"), folder.join("admin.kubeconfig"));
        fs::write(&admin_kubeconfig, kubeconfig(&url, &folder, json!({"token": token})).to_string())?;
        let api = wait::find("the API server", async || {
            etcd.ensure_running().and(api_server.ensure_running())?;
            let Ok(client) = connect(&admin_kubeconfig).await else { return Ok(None) };
            let api = Api { client, namespace: "default".into() };
            Ok(api.call(Method::GET, "/readyz", None).await.is_ok().then_some(api))
        });
        let api = api.await?;

        let mut controllers = vec![CONTROLLERS];
        if minor_version >= 32 {
            controllers.push("volumeattributesclass-protection-controller");
        }
        if has_node {
            controllers.push(NODE_CONTROLLERS);
        }
        let mut manager = program("kube-controller-manager", options.kubernetes)?;
        manager.args(MANAGER_FLAGS).arg(format!("--controllers={}", controllers.join(",")));
        let manager = Service::start(manager, &folder)?;
        let account = api.object("ServiceAccount", "default");
        wait::find("the controller manager", async || manager.ensure_running().and(account.get().await)).await?;
        Ok(Self { api, folder, admin_kubeconfig, minor_version, url, etcd_url, api_server, manager, etcd })
    }

    pub fn kubeconfig(&self, user: Value) -> Value {
        kubeconfig(&self.url, &self.folder, user)
    }

    pub async fn restart_api_server(&self) -> Result<()> {
        self.api_server.restart()?;
        let is_ready = async || {
            self.etcd.ensure_running().and(self.api_server.ensure_running())?;
            Ok(self.api.call(Method::GET, "/readyz", None).await.ok().map(drop))
        };
        wait::find("the API server", is_ready).await
    }

    /// Starts another API server on the same etcd, which runs until its process is dropped. Gives that, and its URL.
    pub async fn second_api_server(&self) -> Result<(Process, String)> {
        let port = process::free_port()?;
        let flags = [format!("--secure-port={port}"), "--audit-log-path=second-audit.jsonl".into()];
        let process = self.api_server.start_twin(&flags)?;
        let url = format!("https://127.0.0.1:{port}");
        let mut config = client_config(&self.admin_kubeconfig).await?;
        config.cluster_url = url.parse()?;
        let api = Api { client: config.try_into()?, namespace: String::new() };
        let is_ready = async || {
            process.ensure_running()?;
            Ok(api.call(Method::GET, "/readyz", None).await.ok())
        };
        wait::find("the second API server", is_ready).await?;
        Ok((process, url))
    }

    /// Deletes from etcd, in one request, each object whose key starts with `/registry/` and then `prefix`.
    pub async fn delete_range(&self, prefix: &str) -> Result<()> {
        let start = format!("/registry/{prefix}");
        let range = json!({"key": BASE64.encode(&start), "range_end": BASE64.encode(format!("{start}~"))});
        let etcd = Api { client: kube::Config::new(self.etcd_url.parse()?).try_into()?, namespace: String::new() };
        etcd.call(Method::POST, "/v3/kv/deleterange", Some(&range)).await.map(drop)
    }

    pub fn stop_controllers(&self) {
        self.manager.stop();
    }

    pub fn restart_controllers(&self) -> Result<()> {
        self.manager.restart()
    }

    pub fn api_server_id(&self) -> u32 {
        self.api_server.id()
    }

    /// Copies etcd's data, with every write that has been answered.
    pub async fn back_up(&self) -> Result<Backup> {
        // etcd can answer a write before its log has it, but not before its log has the write before.
        self.api.create("ConfigMap", &format!("backup-{:08x}", fastrand::u32(..)), json!({})).await?;
        let backup = Backup(process::scratch()?.join("etcd"));
        self.etcd.signal(Signal::STOP)?;
        let copied = copy_folder(&self.folder.join("etcd"), &backup.0);
        self.etcd.signal(Signal::CONT)?;
        copied.map(|()| backup)
    }

    /// Restarts the control plane on the backup, so that objects and resource versions go back to what they were.
    pub async fn restore(&self, backup: &Backup) -> Result<()> {
        for service in [&self.manager, &self.api_server, &self.etcd] {
            service.stop();
        }
        fs::remove_dir_all(self.folder.join("etcd"))?;
        copy_folder(&backup.0, &self.folder.join("etcd"))?;
        self.etcd.restart()?;
        self.restart_api_server().await?;
        self.restart_controllers()
    }

    /// The requests of the service accounts of one namespace.
    pub fn audit(&self, namespace: &str) -> Result<Vec<Value>> {
        let (log, user) =
            (fs::read_to_string(self.folder.join("audit.jsonl"))?, format!("\"system:serviceaccount:{namespace}:"));
        Ok(log.lines().filter(|line| line.contains(&user)).filter_map(|line| serde_json::from_str(line).ok()).collect())
    }
}

fn program(name: &str, version: Option<&str>) -> Result<Command> {
    let path = match version {
        Some(version) => tools::pinned(name, version)?,
        None => tools::find(name)?,
    };
    Ok(Command::new(path))
}

fn minor_version(server: &mut Command) -> Result<u32> {
    let version = process::output(server.arg("--version"))?;
    let minor = version.split('.').nth(1).and_then(|minor| minor.parse().ok());
    minor.with_context(|| format!("cannot read the API server's version from {version:?}"))
}

fn copy_folder(from: &Path, to: &Path) -> Result<()> {
    process::output(Command::new("cp").arg("-Rp").args([from, to])).map(drop)
}

pub async fn client_config(kubeconfig: &Path) -> Result<kube::Config> {
    let mut config =
        kube::Config::from_custom_kubeconfig(Kubeconfig::read_from(kubeconfig)?, &KubeConfigOptions::default()).await?;
    // kube takes the machine's proxy even for an API server on loopback.
    config.proxy_url = None;
    Ok(config)
}

pub async fn connect(kubeconfig: &Path) -> Result<kube::Client> {
    Ok(client_config(kubeconfig).await?.try_into()?)
}

fn kubeconfig(url: &str, folder: &Path, user: Value) -> Value {
    let mut config = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "test",
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "clusters": [{"name": "test", "cluster": {"server": url, "certificate-authority": folder.join("apiserver.crt")}}],
        "users": [{"name": "test"}],
    });
    config["users"][0]["user"] = user;
    config
}

fn write_secrets(folder: &Path, admin_token: &str) -> Result<()> {
    // An administrator's certificate, which is its own authority.
    let (key, mut subject) = (KeyPair::generate()?, CertificateParams::default());
    subject.distinguished_name.push(DnType::OrganizationName, "system:masters");
    fs::write(folder.join("client.crt"), subject.self_signed(&key)?.pem())?;
    fs::write(folder.join("client.key"), key.serialize_pem())?;
    let accounts = KeyPair::generate()?;
    fs::write(folder.join("accounts.key"), accounts.serialize_pem())?;
    fs::write(folder.join("accounts.pub"), accounts.public_key_pem())?;
    fs::write(folder.join("tokens.csv"), format!("{admin_token},admin,admin,system:masters\n"))?;
    let rules = json!([{"level": "Metadata", "userGroups": ["system:serviceaccounts"]}, {"level": "None"}]);
    let policy =
        json!({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["RequestReceived"], "rules": rules});
    Ok(fs::write(folder.join("audit-policy.json"), policy.to_string())?)
}
