//! Creates volumes for claims, and deletes them once they are released.

fn main() -> std::process::ExitCode {
    csi_provisioner::run()
}
