//! Tells the kubelet where a CSI driver's socket is, and again whenever its record is lost or outdated.

fn main() -> std::process::ExitCode {
    csi_node_driver_registrar::run()
}
