//! Packs local programs and the libraries that they need into an image archive, with no container tool.

use std::{
    collections::BTreeSet,
    fs::File,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use serde_json::json;

use super::tools::sha256;
use crate::process;

pub const IMAGE: &str = "localhost/outrigger:test";

/// The programs go into the root. The entrypoint idles, so the image serves as the pods' sandbox too.
pub fn write(programs: &[PathBuf], archive: &Path) -> Result<()> {
    let mut layer = tar::Builder::new(Vec::new());
    layer.sparse(false);
    let mut libraries = BTreeSet::new();
    for program in programs {
        layer
            .append_path_with_name(program, program.file_name().unwrap_or_default())
            .with_context(|| program.display().to_string())?;
        // For a static program, ldd fails.
        let listing = process::output(Command::new("ldd").arg(program)).unwrap_or_default();
        libraries.extend(listing.split_whitespace().filter_map(|word| word.strip_prefix('/')).map(String::from));
    }
    for library in libraries {
        layer.append_path_with_name(format!("/{library}"), library)?;
    }
    let layer = layer.into_inner()?;
    let config = json!({
        "architecture": if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" },
        "os": "linux",
        "config": {"Entrypoint": ["/workload"]},
        "rootfs": {"type": "layers", "diff_ids": [format!("sha256:{}", sha256(&layer))]},
    });
    let manifest = json!([{"Config": "config.json", "RepoTags": [IMAGE], "Layers": ["layer.tar"]}]);

    let mut archive = tar::Builder::new(File::create(archive)?);
    for (name, bytes) in [
        ("layer.tar", layer),
        ("config.json", config.to_string().into()),
        ("manifest.json", manifest.to_string().into()),
    ] {
        let mut header = tar::Header::new_gnu();
        header.set_size(bytes.len() as u64);
        header.set_mode(0o644);
        archive.append_data(&mut header, name, &*bytes)?;
    }
    Ok(archive.finish()?)
}
