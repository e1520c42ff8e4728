//! The binaries' sizes, and the memory of the two that run on every node.

use anyhow::{Result, ensure};
use outrigger_e2e::{binaries::Binaries, cluster::Plane, world::World};

use crate::figures::{Figures, Side, real};

const PROBES: usize = 100_000;
const WARM_UP: usize = 1000;

pub async fn measure(sides: &[(Side, Binaries)], figures: &mut Figures) -> Result<()> {
    let plane = std::sync::Arc::new(Plane::on_loopback().await?);
    for (side, binaries) in sides {
        let size = |name| anyhow::Ok(real(binaries.sidecar(name).metadata()?.len().try_into()?) / 1e6);
        let four = ["csi-provisioner", "csi-attacher", "csi-resizer", "csi-node-driver-registrar"].map(size);
        figures.note(*side, "Size of the four binaries", four.into_iter().sum::<Result<_>>()?, "MB")?;

        let world = World::new(plane.clone(), binaries).await?;
        let registrar = world.program("csi-node-driver-registrar").flags("--kubelet-registration-path=/csi.sock");
        let registrar = registrar.path("--plugin-registration-path", &world.folder);
        for (name, launch) in
            [("csi-node-driver-registrar", registrar), ("livenessprobe", world.program("livenessprobe"))]
        {
            figures.note(*side, &format!("{name}: size"), size(name)?, "MB")?;
            let sidecar = launch.spawn()?;
            sidecar.until_status("/healthz", 200).await?;
            // Only our own growth is in question.
            for probes in [WARM_UP, PROBES].into_iter().take(if *side == Side::Ours { 2 } else { 1 }) {
                for _ in 0..probes {
                    ensure!(sidecar.get("/healthz")?.0 == 200, "a probe failed");
                }
                figures.note(
                    *side,
                    &format!("{name}: memory after {probes} probes"),
                    sidecar.mebibytes("VmRSS")?,
                    "MiB",
                )?;
            }
        }
    }
    Ok(())
}
