//! Finds etcd, Kubernetes and their tools, or installs pinned builds of them from conda-forge into a cache.

use std::{
    env,
    fmt::Write as _,
    fs::{self, File},
    io::{Cursor, Read},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use rattler_conda_types::{Channel, ChannelConfig, Subdir};
use ureq::tls::{RootCerts, TlsConfig};

/// Names a mirror of the channel.
const CHANNEL_VARIABLE: &str = "OUTRIGGER_CONDA_CHANNEL";
/// Chooses among the pinned versions of Kubernetes.
const KUBERNETES_VARIABLE: &str = "OUTRIGGER_KUBERNETES";

/// The last etcd that cannot report a watch's progress, and the only one that conda-forge has.
pub const OLD_ETCD: &str = "3.4.16";

struct Package {
    programs: &'static [&'static str],
    file: &'static str,
    sha256: &'static str,
}

impl Package {
    /// A package's file is named `NAME-VERSION-BUILD`.
    fn version(&self) -> &'static str {
        self.file.rsplit('-').nth(1).unwrap_or_default()
    }
}

const SERVERS: &[&str] = &["kube-apiserver", "kube-controller-manager", "kube-scheduler"];

/// A program's first package is its default.
const PACKAGES: &[Package] = &[
    Package {
        programs: &["etcd"],
        file: "etcd-3.4.16-ha8f183a_0.tar.bz2",
        sha256: "0ecaf7feef2caa0eb0d9f7fb5054c40a54d269167020ec870f8697617361e8a4",
    },
    Package {
        programs: SERVERS,
        file: "kubernetes-server-1.34.3-h6950dcc_0.conda",
        sha256: "631a0431adb3dde7c9599b4dc0f8b8b2c53d2c7bb3b1dc558f66adef0024c907",
    },
    Package {
        programs: &["kubelet"],
        file: "kubernetes-node-1.34.3-h6950dcc_0.conda",
        sha256: "d1f62e267993e810823d9feecd9937b0295115d285a703e345630a9df4131c16",
    },
    Package {
        programs: SERVERS,
        file: "kubernetes-server-1.33.4-hc050d84_0.conda",
        sha256: "a961963d4f91b4763933e3ca79fe67572a9a3a3826b1dfea4e159d0aca2f4cb9",
    },
    Package {
        programs: SERVERS,
        file: "kubernetes-server-1.29.4-hca7a7c1_0.conda",
        sha256: "5faca8d0481bde579f00d1fda0b4a97e0b33f36526a9ea1188a75a0fbfe381d3",
    },
    Package {
        programs: &["kubelet"],
        file: "kubernetes-node-1.33.4-hc050d84_0.conda",
        sha256: "9b18045f00f969cfd1691a7744bdd536e531c80b01178b73fadfc3fc181cb8aa",
    },
    Package {
        programs: &["kubelet"],
        file: "kubernetes-node-1.29.4-hca7a7c1_0.conda",
        sha256: "1b2c35e8f021cb8aa0f98c54456645bb42dd646ad32a060bf58ab0fb7942db6b",
    },
    Package {
        programs: &["kubectl"],
        file: "kubernetes-client-1.34.3-h6950dcc_0.conda",
        sha256: "1d64241b9bc5bd6513094543b98e19ce80918b9df392cee6e001aebaafadcc8e",
    },
    Package {
        programs: &["helm"],
        file: "kubernetes-helm-4.2.0-h519d9b9_0.conda",
        sha256: "3ffe57d53a8e727ac8c896efad0c2cd334bda2aa9d79332a0b63beccbbff693b",
    },
    Package {
        programs: &["prometheus"],
        file: "prometheus-2.34.0-ha8f183a_0.tar.bz2",
        sha256: "8fa3d0b91d722c2e98ce9f74f497f9e5a7134f60cd9454766a84bd887b948954",
    },
    Package {
        programs: &["actionlint"],
        file: "actionlint-1.7.12-h8bc977c_0.conda",
        sha256: "1fff5ee0d83045ef90104ca83f52b4c44feb4ab2036fc7903fe9733f50721209",
    },
];

pub fn on_path(program: &str) -> Option<PathBuf> {
    let folders = ["KUBEBUILDER_ASSETS", "PATH"]
        .into_iter()
        .filter_map(env::var_os)
        .flat_map(|list| env::split_paths(&list).collect::<Vec<_>>());
    folders.map(|folder| folder.join(program)).find(|path| path.is_file())
}

/// The program of the version that the environment asks for, or else the machine's own, or else the default.
pub fn find(program: &str) -> Result<PathBuf> {
    let is_kubernetes = SERVERS.contains(&program) || program == "kubelet";
    if is_kubernetes && let Ok(version) = env::var(KUBERNETES_VARIABLE) {
        return pinned(program, &version).with_context(|| format!("cannot follow {KUBERNETES_VARIABLE}"));
    }
    if let Some(path) = on_path(program) {
        return Ok(path);
    }
    let package = packages_of(program).next().context("no build is pinned for this platform");
    package
        .and_then(|package| install(package, program))
        .with_context(|| format!("cannot get {program}; put it on PATH or in the folder that KUBEBUILDER_ASSETS names"))
}

/// The pinned build of this version, whatever the machine has installed.
pub fn pinned(program: &str, version: &str) -> Result<PathBuf> {
    let package = packages_of(program).find(|package| package.version() == version).with_context(|| {
        let versions: Vec<_> = packages_of(program).map(Package::version).collect();
        format!("{program} {version:?} is not pinned for this platform, which has {versions:?}")
    })?;
    install(package, program)
}

fn packages_of(program: &str) -> impl Iterator<Item = &'static Package> {
    let is_pinned = (env::consts::OS, env::consts::ARCH) == ("linux", "x86_64");
    PACKAGES.iter().filter(move |package| is_pinned && package.programs.contains(&program))
}

fn install(package: &Package, program: &str) -> Result<PathBuf> {
    let cache = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".cache")));
    let cache = cache.unwrap_or_else(env::temp_dir).join("outrigger");
    fs::create_dir_all(&cache)?;
    let (lock, folder) = (File::create(cache.join("lock"))?, cache.join(package.file));
    lock.lock()?;
    if !folder.exists() {
        let unpacked = tempfile::tempdir_in(&cache)?;
        unpack(package, &download(package)?, unpacked.path())?;
        fs::rename(unpacked.keep(), &folder)?;
    }
    Ok(folder.join(program))
}

fn download(package: &Package) -> Result<Vec<u8>> {
    let channel = env::var(CHANNEL_VARIABLE).unwrap_or_else(|_| "conda-forge".into());
    let channel = Channel::from_str(channel, &ChannelConfig::default_with_root_dir(env::current_dir()?))
        .with_context(|| format!("{CHANNEL_VARIABLE} does not name a channel"))?;
    let url = channel.platform_url(Subdir::Linux64).join(package.file)?.to_string();
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build();
    let agent = ureq::Agent::config_builder().tls_config(tls).build().new_agent();
    let body = agent.get(&url).call().with_context(|| format!("cannot download {url}"))?.into_body();
    let (mut reader, mut bytes) = (body.into_reader(), Vec::new());
    eprint!("Downloading {}:", package.file);
    while (&mut reader).take(16 << 20).read_to_end(&mut bytes)? > 0 {
        eprint!(" {} MB", bytes.len() / 1_000_000);
    }
    eprintln!();
    ensure!(sha256(&bytes) == package.sha256, "{url} does not have the pinned checksum");
    Ok(bytes)
}

fn unpack(package: &Package, bytes: &[u8], folder: &Path) -> Result<()> {
    let mut zip;
    let stream: Box<dyn Read> = if let Some(stem) = package.file.strip_suffix(".conda") {
        zip = zip::ZipArchive::new(Cursor::new(bytes))?;
        Box::new(zstd::Decoder::new(zip.by_name(&format!("pkg-{stem}.tar.zst"))?)?)
    } else {
        Box::new(bzip2::read::BzDecoder::new(bytes))
    };
    for entry in tar::Archive::new(stream).entries()? {
        let mut entry = entry?;
        let path = entry.path()?.into_owned();
        if let Some(program) = package.programs.iter().find(|program| path == Path::new("bin").join(program)) {
            entry.unpack(folder.join(program))?;
        }
    }
    Ok(())
}

pub fn sha256(bytes: &[u8]) -> String {
    aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, bytes).as_ref().iter().fold(String::new(), |mut hex, byte| {
        let _ = write!(hex, "{byte:02x}");
        hex
    })
}
