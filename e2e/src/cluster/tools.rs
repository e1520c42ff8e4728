//! Finds etcd, Kubernetes and their tools, or installs pinned builds of them from conda-forge into a cache.

use std::{
    env,
    fmt::Write as _,
    fs::{self, File},
    io::{Cursor, Read},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use ureq::tls::{RootCerts, TlsConfig};

/// Names a mirror of the channel.
const CHANNEL_VARIABLE: &str = "OUTRIGGER_CONDA_CHANNEL";
const CHANNEL: &str = "https://conda.anaconda.org/conda-forge";

struct Package {
    programs: &'static [&'static str],
    file: &'static str,
    sha256: &'static str,
}

const PACKAGES: [Package; 7] = [
    Package {
        programs: &["etcd"],
        file: "etcd-3.4.16-ha8f183a_0.tar.bz2",
        sha256: "0ecaf7feef2caa0eb0d9f7fb5054c40a54d269167020ec870f8697617361e8a4",
    },
    Package {
        programs: &["kube-apiserver", "kube-controller-manager", "kube-scheduler"],
        file: "kubernetes-server-1.34.3-h6950dcc_0.conda",
        sha256: "631a0431adb3dde7c9599b4dc0f8b8b2c53d2c7bb3b1dc558f66adef0024c907",
    },
    Package {
        programs: &["kubelet"],
        file: "kubernetes-node-1.34.3-h6950dcc_0.conda",
        sha256: "d1f62e267993e810823d9feecd9937b0295115d285a703e345630a9df4131c16",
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

pub fn find(program: &str) -> Result<PathBuf> {
    if let Some(path) = on_path(program) {
        return Ok(path);
    }
    let advice = || format!("cannot get {program}; put it on PATH or in the folder that KUBEBUILDER_ASSETS names");
    let is_pinned = (env::consts::OS, env::consts::ARCH) == ("linux", "x86_64");
    let package =
        PACKAGES.iter().find(|package| is_pinned && package.programs.contains(&program)).with_context(advice)?;
    let cache = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".cache")));
    let cache = cache.unwrap_or_else(env::temp_dir).join("outrigger");
    fs::create_dir_all(&cache)?;
    let (lock, folder) = (File::create(cache.join("lock"))?, cache.join(package.file));
    lock.lock()?;
    if !folder.exists() {
        let unpacked = tempfile::tempdir_in(&cache)?;
        unpack(package, &download(package).with_context(advice)?, unpacked.path())?;
        fs::rename(unpacked.keep(), &folder)?;
    }
    Ok(folder.join(program))
}

fn download(package: &Package) -> Result<Vec<u8>> {
    let url = format!("{}/linux-64/{}", env::var(CHANNEL_VARIABLE).as_deref().unwrap_or(CHANNEL), package.file);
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
