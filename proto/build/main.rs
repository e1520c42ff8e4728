//! Compiles the .proto files with protox, so that no protoc is needed.

mod impls;

use std::{env, error::Error, fs, path::PathBuf};

const FILES: [&str; 2] = ["csi.proto", "registration.proto"];

fn main() -> Result<(), Box<dyn Error>> {
    for file in FILES {
        println!("cargo::rerun-if-changed={file}");
    }
    let mut compiler = protox::Compiler::new(["."])?;
    compiler.include_source_info(true).include_imports(true).open_files(FILES)?;

    tonic_prost_build::configure()
        .build_client(false)
        .build_transport(false)
        .btree_map(".")
        // The derived form would print secrets; `impls` writes one that cannot.
        .skip_debug(["."])
        .compile_fds(compiler.file_descriptor_set())?;

    let out = PathBuf::from(env::var("OUT_DIR")?);
    for file in compiler.descriptor_pool().files().filter(|file| FILES.contains(&file.name())) {
        fs::write(out.join(format!("{}.impls.rs", file.package_name())), impls::for_file(&file)?)?;
    }
    Ok(())
}
