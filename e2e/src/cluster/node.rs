//! A whole node: the control plane with a scheduler, containerd and a kubelet, in namespaces that have no way out.

use std::{env, fs, path::Path, process::Command, sync::Arc};

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use serde_json::json;

use super::{
    image::{self, IMAGE},
    plane::Plane,
    tools,
};
use crate::{
    binaries::Binaries,
    process::{self, Process},
    wait,
};

pub const NAME: &str = "node";
pub const KUBELET_FOLDER: &str = "/var/lib/kubelet";

const INSIDE_VARIABLE: &str = "OUTRIGGER_INSIDE_NODE";
const UNSHARE: [&str; 6] = ["--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"];
/// The first service address. With the API server listening on it, pods need no kube-proxy.
const ADDRESS: &str = "10.96.0.1";
const RUNTIME_SOCKET: &str = "/run/containerd/containerd.sock";

/// Says why a node cannot run on this machine, if it cannot.
pub fn check() -> Result<()> {
    ensure!(cfg!(target_os = "linux") && rustix::process::geteuid().is_root(), "a node needs Linux and root");
    for program in ["unshare", "mount", "ip", "containerd", "ctr", "runc"] {
        tools::on_path(program).with_context(|| format!("a node needs {program} on PATH"))?;
    }
    network_plugins()?;
    process::output(Command::new("unshare").args(UNSHARE).arg("true"))
        .context("a node needs private namespaces")
        .map(drop)
}

fn network_plugins() -> Result<&'static str> {
    let has_them = |folder: &&str| Path::new(folder).join("ptp").exists();
    ["/usr/lib/cni", "/opt/cni/bin", "/usr/libexec/cni"]
        .into_iter()
        .find(has_them)
        .context("a node needs the CNI plugins")
}

pub fn is_inside() -> bool {
    env::var_os(INSIDE_VARIABLE).is_some()
}

/// A command that runs `program` inside new namespaces, where it can call [`Node::start`].
pub fn enter(program: &Path) -> Result<Command> {
    // There is no network inside, so whatever must be downloaded is downloaded now.
    ["etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubelet"]
        .into_iter()
        .try_for_each(|name| tools::find(name).map(drop))?;
    let mut command = Command::new("unshare");
    command.args(UNSHARE).arg(program).env(INSIDE_VARIABLE, "1");
    Ok(command)
}

pub struct Node {
    pub plane: Arc<Plane>,
    kubelet: Mutex<(Command, Process)>,
    _others: [Process; 2],
}

impl Node {
    pub async fn start(binaries: &Binaries) -> Result<Self> {
        ensure!(is_inside(), "a node must not start outside its namespaces");
        isolate()?;
        let plane = Plane::for_node(ADDRESS).await?;
        let folder = &plane.folder;
        let log = |name: &str| folder.join(format!("{name}.log"));
        configure(folder)?;

        let runtime = Process::spawn(
            Command::new("containerd").arg("--config").arg(folder.join("containerd.toml")),
            &log("containerd"),
        )?;
        let mut scheduler = Command::new(tools::find("kube-scheduler")?);
        scheduler.arg("--kubeconfig").arg(&plane.admin_kubeconfig).args(["--leader-elect=false", "--secure-port=0"]);
        let scheduler = Process::spawn(&mut scheduler, &log("kube-scheduler"))?;

        let packed = tempfile::tempdir_in(folder)?;
        let archives = image::archives(binaries, packed.path())?;
        wait::find("containerd", async || {
            runtime.ensure_running().map(|()| Path::new(RUNTIME_SOCKET).exists().then_some(()))
        })
        .await?;
        for archive in archives {
            process::output(Command::new("ctr").args(["--namespace", "k8s.io", "images", "import"]).arg(archive))?;
        }
        drop(packed);

        let mut command = Command::new(tools::find("kubelet")?);
        command.arg("--kubeconfig").arg(&plane.admin_kubeconfig).arg("--config").arg(folder.join("kubelet.json"));
        let kubelet = join(&plane, command.args(["--hostname-override", NAME, "--node-ip", ADDRESS])).await?;
        Ok(Self { plane: plane.into(), kubelet: (command, kubelet).into(), _others: [runtime, scheduler] })
    }

    pub fn stop_kubelet(&self) {
        self.kubelet.lock().1.kill();
    }

    pub fn start_kubelet(&self) -> Result<()> {
        let (command, process) = &mut *self.kubelet.lock();
        *process = Process::spawn(command, &process.log_file)?;
        Ok(())
    }
}

/// Runs the kubelet until its node is ready. It can crash as it starts, so it gets a second try, as a service would.
async fn join(plane: &Plane, command: &mut Command) -> Result<Process> {
    let (node, mut second_try) = (plane.api.object("Node", NAME), Some(()));
    loop {
        let kubelet = Process::spawn(command, &plane.folder.join("kubelet.log"))?;
        let is_ready = async || {
            kubelet.ensure_running()?;
            let found = node.get().await?;
            Ok(found.filter(|node| node["status"]["conditions"].is_array() && node["spec"]["taints"].is_null()))
        };
        let Err(error) = wait::find("the node", is_ready).await else { return Ok(kubelet) };
        let log = kubelet.log();
        let crash = log.lines().find(|line| ["fatal error:", "panic:", "SIG"].iter().any(|it| line.starts_with(it)));
        match crash.zip(second_try.take()) {
            Some((crash, ())) => eprintln!("The kubelet crashed as it started, and is started again: {crash}"),
            None => return Err(error.context(process::tail(&kubelet.log_file))),
        }
    }
}

/// Keeps what the node's programs write, kernel settings included, away from the machine.
fn isolate() -> Result<()> {
    let run = |line: &str| {
        let mut words = line.split(' ');
        process::output(Command::new(words.next().unwrap_or_default()).args(words)).map(drop)
    };
    for folder in ["/run", "/var/log", "/dev/shm", KUBELET_FOLDER, "/var/lib/cni"] {
        fs::create_dir_all(folder)?;
        run(&format!("mount -t tmpfs -o size=50% node {folder}"))?;
    }
    let settings = [
        "vm/overcommit_memory",
        "vm/panic_on_oom",
        "kernel/panic",
        "kernel/panic_on_oops",
        "kernel/keys/root_maxkeys",
        "kernel/keys/root_maxbytes",
    ];
    for (number, setting) in
        settings.into_iter().enumerate().filter(|(_, setting)| Path::new("/proc/sys").join(setting).exists())
    {
        fs::write(format!("/run/setting-{number}"), "0")?;
        run(&format!("mount --bind /run/setting-{number} /proc/sys/{setting}"))?;
    }
    ["mount --make-rshared /", "ip link set lo up", &format!("ip address add {ADDRESS}/32 dev lo")]
        .into_iter()
        .try_for_each(run)
}

fn configure(folder: &Path) -> Result<()> {
    let addresses =
        json!({"type": "host-local", "subnet": "10.244.0.0/24", "routes": [{"dst": format!("{ADDRESS}/32")}]});
    let network = json!({"cniVersion": "0.4.0", "name": "pods", "plugins": [{"type": "ptp", "ipam": addresses}]});
    fs::create_dir(folder.join("cni"))?;
    fs::write(folder.join("cni/pods.conflist"), network.to_string())?;

    let (place, plugins) = (folder.display(), network_plugins()?);
    let runtime = format!(
        r#"version = 2
root = "{place}/containerd"
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{IMAGE}"
disable_apparmor = true
restrict_oom_score_adj = true
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "{plugins}"
conf_dir = "{place}/cni"
"#
    );
    fs::write(folder.join("containerd.toml"), runtime)?;

    let kubelet = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": format!("unix://{RUNTIME_SOCKET}"),
        "authentication": {"anonymous": {"enabled": true}, "webhook": {"enabled": false}},
        "authorization": {"mode": "AlwaysAllow"},
        "cgroupsPerQOS": false,
        "enforceNodeAllocatable": [],
        "evictionHard": {"memory.available": "1Mi"},
        "failSwapOn": false,
        "imageGCHighThresholdPercent": 100,
        "makeIPTablesUtilChains": false,
        "nodeStatusUpdateFrequency": "1s",
        "resolvConf": "",
        "syncFrequency": "1s",
        "volumePluginDir": folder.join("flex"),
    });
    Ok(fs::write(folder.join("kubelet.json"), kubelet.to_string())?)
}
