//! What one scenario has to itself: a namespace, a driver, and accounts for the sidecars.

use std::{
    fs,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
};

use anyhow::{Result, ensure};
use http::Method;
use serde_json::{Value, json};

use crate::{
    api::{Api, text},
    binaries::Binaries,
    cluster::Plane,
    driver::Driver,
    process,
    proxy::Proxy,
    roles::{self, Role},
    sidecar::{Launch, Sidecar},
};

const VOLUMES: &str = "volumes";

pub struct World {
    pub api: Api,
    pub plane: Arc<Plane>,
    pub driver: Driver,
    /// Of the namespace, and the start of each cluster-wide name.
    pub name: String,
    pub folder: PathBuf,
    pub binaries: Binaries,
    pub expects_refusals: bool,
}

impl World {
    pub async fn new(plane: Arc<Plane>, binaries: &Binaries) -> Result<Self> {
        static COUNT: AtomicU32 = AtomicU32::new(1);
        let (name, folder) = (format!("w{:03}", COUNT.fetch_add(1, Ordering::Relaxed)), process::scratch()?);
        plane.api.create("Namespace", &name, json!({})).await?;
        let driver = Driver::start(&format!("{name}.outrigger.test"), &folder.join("csi.sock"), &folder.join(VOLUMES))?;
        Ok(Self {
            api: plane.api.within(&name),
            plane,
            driver,
            name,
            folder,
            binaries: binaries.clone(),
            expects_refusals: false,
        })
    }

    pub fn storage_folder(&self) -> PathBuf {
        self.folder.join(VOLUMES)
    }

    pub fn driver_name(&self) -> String {
        self.driver.storage().name.clone()
    }

    /// The name of a cluster-wide object.
    pub fn own(&self, name: &str) -> String {
        format!("{}-{name}", self.name)
    }

    /// Gives a controller the stock role less what `withheld` picks by resource and verb. It must come before its start.
    pub async fn restrict(&mut self, role: Role, withheld: impl Fn(&str, &str) -> bool) -> Result<()> {
        self.expects_refusals = true;
        self.account(role, withheld).await.map(drop)
    }

    pub async fn grant(&self, role: Role, resources: &str, verbs: &str) -> Result<()> {
        roles::grant(&self.api, role.program(), resources, verbs).await
    }

    pub async fn kubeconfig(&self, role: Role) -> Result<PathBuf> {
        self.account(role, |_, _| false).await
    }

    async fn account(&self, role: Role, withheld: impl Fn(&str, &str) -> bool) -> Result<PathBuf> {
        let kubeconfig = self.folder.join(format!("{}.kubeconfig", role.program()));
        if !kubeconfig.exists() {
            self.api.create("ServiceAccount", role.program(), json!({})).await?;
            roles::grant_stock(&self.api, role.program(), role, withheld).await?;
            fs::write(
                &kubeconfig,
                self.plane.kubeconfig(json!({"token": self.token(role, json!({})).await?})).to_string(),
            )?;
        }
        Ok(kubeconfig)
    }

    pub async fn token(&self, role: Role, spec: Value) -> Result<String> {
        let path = format!("{}/token", self.api.object("ServiceAccount", role.program()).path);
        let request = json!({"spec": crate::api::merged(json!({"expirationSeconds": 86_400}), spec)});
        Ok(text(&self.api.call(Method::POST, &path, Some(&request)).await?["status"]["token"]).into())
    }

    /// Any program, pointed at the driver if it has one.
    pub fn program(&self, name: &str) -> Launch {
        let launch = Launch {
            program: self.binaries.sidecar(name),
            folder: self.folder.clone(),
            arguments: Vec::new(),
            environment: Vec::new(),
            host: None,
        };
        if name == Role::SnapshotController.program() {
            return launch;
        }
        launch.path("--csi-address", &self.driver.socket)
    }

    pub async fn launch(&self, role: Role) -> Result<Launch> {
        Ok(self
            .program(role.program())
            .path("--kubeconfig", &self.kubeconfig(role).await?)
            .env("POD_NAMESPACE", &self.name))
    }

    pub async fn start(&self, role: Role, flags: &str) -> Result<Sidecar> {
        self.launch(role).await?.flags(flags).start().await
    }

    /// Starts a controller that reaches the API server through a proxy.
    pub async fn start_behind_proxy(&self, role: Role, flags: &str) -> Result<(Sidecar, Proxy)> {
        let proxy = self.proxy(role).await?;
        Ok((self.start_through(&proxy, role, flags).await?, proxy))
    }

    /// A proxy for a controller that has not started yet.
    pub async fn proxy(&self, role: Role) -> Result<Proxy> {
        Proxy::start(&self.kubeconfig(role).await?).await
    }

    pub async fn start_through(&self, proxy: &Proxy, role: Role, flags: &str) -> Result<Sidecar> {
        self.launch(role).await?.path("--kubeconfig", &proxy.kubeconfig).flags(flags).start().await
    }

    pub fn logs(&self) -> Vec<PathBuf> {
        let files = fs::read_dir(&self.folder).into_iter().flatten().flatten().map(|entry| entry.path());
        files.filter(|path| path.extension().is_some_and(|extension| extension == "log")).collect()
    }

    /// What must hold after every scenario: no panic, and no request that the role forbids.
    pub fn check_conduct(&self) -> Result<()> {
        for log in self.logs() {
            ensure!(!String::from_utf8_lossy(&fs::read(&log)?).contains("panicked"), "{} shows a panic", log.display());
        }
        let refusal = self
            .plane
            .audit(&self.name)?
            .into_iter()
            .find(|request| request["annotations"]["authorization.k8s.io/decision"] == "forbid");
        ensure!(
            self.expects_refusals || refusal.is_none(),
            "a request was forbidden: {}",
            json!(refusal)["responseStatus"]["message"]
        );
        Ok(())
    }
}
