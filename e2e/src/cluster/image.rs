//! The images that a node needs. Without built ones, local programs are packed with the libraries that they need.

use std::{
    collections::BTreeSet,
    env,
    fs::{self, File},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::tools::sha256;
use crate::{
    binaries::{self, Binaries, SIDECARS},
    process,
};

/// Names the folder into which `deploy/images/build` has saved the images.
const FOLDER_VARIABLE: &str = "OUTRIGGER_IMAGES";
const TAG: &str = concat!("v", env!("CARGO_PKG_VERSION"));

/// The test driver and the pods' workload. Its entrypoint idles, so it serves as the pods' sandbox too.
pub const IMAGE: &str = "localhost/outrigger-test:1";

/// The image whose entrypoint is `program`.
pub fn of(program: &str) -> String {
    format!("localhost/outrigger/{program}:{TAG}")
}

/// Gives the archives to import. Those that it makes are in `folder`.
pub(super) fn archives(binaries: &Binaries, folder: &Path) -> Result<Vec<PathBuf>> {
    let (tests, sidecars) = (folder.join("test.tar"), folder.join("sidecars.tar"));
    let programs = ["test-driver", "workload"].map(|name| binaries.own(name)).into_iter();
    write(programs.chain(binaries::hostpath_programs()), &[(IMAGE.into(), json!(["/workload"]))], &tests)?;
    if let Some(built) = env::var_os(FOLDER_VARIABLE) {
        let built = fs::read_dir(built).with_context(|| format!("cannot read ${FOLDER_VARIABLE}"))?;
        return Ok(built.flatten().map(|entry| entry.path()).chain([tests]).collect());
    }
    let mut images = SIDECARS.map(|name| (of(name), json!([format!("/{name}")]))).to_vec();
    images.push((format!("localhost/outrigger:{TAG}"), Value::Null));
    write(
        SIDECARS.map(|name| binaries.sidecar(name)).into_iter().chain([binaries.own("csi-preflight")]),
        &images,
        &sidecars,
    )?;
    Ok(vec![tests, sidecars])
}

/// `images` are names with entrypoints. They share one layer, with the programs in its root.
fn write(programs: impl Iterator<Item = PathBuf>, images: &[(String, Value)], archive: &Path) -> Result<()> {
    let mut layer = tar::Builder::new(Vec::new());
    layer.sparse(false);
    let mut libraries = BTreeSet::new();
    for program in programs {
        layer
            .append_path_with_name(&program, program.file_name().unwrap_or_default())
            .with_context(|| program.display().to_string())?;
        // For a static program, ldd fails.
        let listing = process::output(Command::new("ldd").arg(program)).unwrap_or_default();
        libraries.extend(listing.split_whitespace().filter_map(|word| word.strip_prefix('/')).map(String::from));
    }
    for library in libraries {
        layer.append_path_with_name(format!("/{library}"), library)?;
    }
    let layer = layer.into_inner()?;
    let rootfs = json!({"type": "layers", "diff_ids": [format!("sha256:{}", sha256(&layer))]});
    let architecture = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
    let (mut files, mut manifest) = (vec![("layer.tar".to_owned(), layer)], Vec::new());
    for (number, (name, entrypoint)) in images.iter().enumerate() {
        let config = json!({"architecture": architecture, "os": "linux", "config": {"Entrypoint": entrypoint}, "rootfs": rootfs});
        manifest.push(json!({"Config": format!("{number}.json"), "RepoTags": [name], "Layers": ["layer.tar"]}));
        files.push((format!("{number}.json"), config.to_string().into()));
    }
    files.push(("manifest.json".into(), json!(manifest).to_string().into()));

    let mut archive = tar::Builder::new(File::create(archive)?);
    for (name, bytes) in files {
        let mut header = tar::Header::new_gnu();
        header.set_size(bytes.len() as u64);
        header.set_mode(0o644);
        archive.append_data(&mut header, name, &*bytes)?;
    }
    Ok(archive.finish()?)
}
