//! etcd, the API server and the controller manager.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::Result;
use http::Method;
use kube::config::{KubeConfigOptions, Kubeconfig};
use parking_lot::Mutex;
use rcgen::{CertificateParams, DnType, KeyPair};
use serde_json::{Value, json};

use super::tools;
use crate::{
    api::Api,
    process::{self, Process},
    wait,
};

/// Those that storage needs. The node controllers would remove the scenarios' imaginary nodes and their pods.
const CONTROLLERS: &str = "persistentvolume-binder,persistentvolume-expander,attachdetach,pv-protection,pvc-protection,\
    serviceaccount,root-ca-cert-publisher,namespace,volumeattributesclass-protection-controller";

pub struct Plane {
    pub api: Api,
    pub folder: PathBuf,
    pub admin_kubeconfig: PathBuf,
    url: String,
    api_server: Mutex<(Command, Process)>,
    manager: Mutex<(Command, Process)>,
    _etcd: Process,
}

impl Plane {
    pub async fn on_loopback() -> Result<Self> {
        Self::start("127.0.0.1", process::free_port()?, &["--endpoint-reconciler-type=none"], &[CONTROLLERS]).await
    }

    pub(super) async fn for_node(address: &str) -> Result<Self> {
        Self::start(
            address,
            443,
            &[],
            &[CONTROLLERS, "nodelifecycle,deployment,replicaset,daemonset,job,garbagecollector"],
        )
        .await
    }

    async fn start(address: &str, port: u16, server_flags: &[&str], controllers: &[&str]) -> Result<Self> {
        let (folder, token) = (process::scratch()?, format!("{:032x}", fastrand::u128(..)));
        let program = |name| {
            anyhow::Ok(Command::new(tools::find(name)?)).map(|mut command| {
                command.current_dir(&folder);
                command
            })
        };
        let log = |name: &str| folder.join(format!("{name}.log"));
        write_secrets(&folder, &token)?;

        let [etcd_url, peer_url] =
            [process::free_port()?, process::free_port()?].map(|port| format!("http://127.0.0.1:{port}"));
        let mut etcd = program("etcd")?;
        etcd.args([
            "--data-dir=etcd",
            "--unsafe-no-fsync",
            "--quota-backend-bytes=8000000000",
            "--listen-peer-urls",
            &peer_url,
        ]);
        let etcd = Process::spawn(
            etcd.args(["--listen-client-urls", &etcd_url, "--advertise-client-urls", &etcd_url]),
            &log("etcd"),
        )?;

        let mut server = program("kube-apiserver")?;
        server.args(["--etcd-servers", &etcd_url, "--bind-address", address, "--advertise-address", address]);
        server.args(server_flags).arg(format!("--secure-port={port}")).args([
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
            "--feature-gates=MutableCSINodeAllocatableCount=true,CrossNamespaceVolumeDataSource=true",
        ]);
        let api_server = Process::spawn(&mut server, &log("kube-apiserver"))?;

        let (url, admin_kubeconfig) = (format!("https://{address}:{port}"), folder.join("admin.kubeconfig"));
        fs::write(&admin_kubeconfig, kubeconfig(&url, &folder, json!({"token": token})).to_string())?;
        let api = wait::find("the API server", async || {
            etcd.ensure_running().and(api_server.ensure_running())?;
            let Ok(client) = connect(&admin_kubeconfig).await else { return Ok(None) };
            let api = Api { client, namespace: "default".into() };
            Ok(api.call(Method::GET, "/readyz", None).await.is_ok().then_some(api))
        });
        let api = api.await?;

        let mut manager = program("kube-controller-manager")?;
        manager.args([
            "--kubeconfig=admin.kubeconfig",
            "--leader-elect=false",
            "--secure-port=0",
            "--root-ca-file=apiserver.crt",
        ]);
        manager.args(["--kube-api-qps=1000", "--kube-api-burst=1000", "--pvclaimbinder-sync-period=5s"]);
        manager.arg("--flex-volume-plugin-dir=flex").arg(format!("--controllers={}", controllers.join(",")));
        let controllers = Process::spawn(&mut manager, &log("kube-controller-manager"))?;
        let account = api.object("ServiceAccount", "default");
        wait::find("the controller manager", async || controllers.ensure_running().and(account.get().await)).await?;
        let (api_server, manager) = ((server, api_server).into(), (manager, controllers).into());
        Ok(Self { api, folder, admin_kubeconfig, url, api_server, manager, _etcd: etcd })
    }

    pub fn kubeconfig(&self, user: Value) -> Value {
        kubeconfig(&self.url, &self.folder, user)
    }

    pub async fn restart_api_server(&self) -> Result<()> {
        restart(&self.api_server)?;
        wait::find("the API server", async || Ok(self.api.call(Method::GET, "/readyz", None).await.ok().map(drop)))
            .await
    }

    pub fn stop_controllers(&self) {
        self.manager.lock().1.kill();
    }

    pub fn restart_controllers(&self) -> Result<()> {
        restart(&self.manager)
    }

    pub fn api_server_id(&self) -> u32 {
        self.api_server.lock().1.id()
    }

    /// The requests of the service accounts of one namespace.
    pub fn audit(&self, namespace: &str) -> Result<Vec<Value>> {
        let (log, user) =
            (fs::read_to_string(self.folder.join("audit.jsonl"))?, format!("\"system:serviceaccount:{namespace}:"));
        Ok(log.lines().filter(|line| line.contains(&user)).filter_map(|line| serde_json::from_str(line).ok()).collect())
    }
}

fn restart(program: &Mutex<(Command, Process)>) -> Result<()> {
    let (command, process) = &mut *program.lock();
    process.kill();
    *process = Process::spawn(command, &process.log_file)?;
    Ok(())
}

pub async fn connect(kubeconfig: &Path) -> Result<kube::Client> {
    let mut config =
        kube::Config::from_custom_kubeconfig(Kubeconfig::read_from(kubeconfig)?, &KubeConfigOptions::default()).await?;
    // kube takes the machine's proxy even for an API server on loopback.
    config.proxy_url = None;
    Ok(kube::Client::try_from(config)?)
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
