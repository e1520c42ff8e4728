//! Recognises the Kubernetes CSI sidecars by their images and their binaries.

pub const PROVISIONER: &str = csi_provisioner::PROGRAM.name;
pub const ATTACHER: &str = csi_attacher::PROGRAM.name;
pub const RESIZER: &str = csi_resizer::PROGRAM.name;
pub const SNAPSHOTTER: &str = csi_snapshotter::PROGRAM.name;
pub const SNAPSHOT_CONTROLLER: &str = snapshot_controller::PROGRAM.name;
pub const REGISTRAR: &str = csi_node_driver_registrar::PROGRAM.name;
pub const LIVENESS_PROBE: &str = livenessprobe::PROGRAM.name;

/// Each of upstream's programs, with the names that distributions give its image besides its own.
const PROGRAMS: [(&str, &[&str]); 12] = [
    (PROVISIONER, &["external-provisioner"]),
    (ATTACHER, &["external-attacher"]),
    (RESIZER, &["external-resizer"]),
    (SNAPSHOTTER, &["external-snapshotter"]),
    (SNAPSHOT_CONTROLLER, &[]),
    (REGISTRAR, &["node-driver-registrar"]),
    (LIVENESS_PROBE, &[]),
    ("csi-external-health-monitor-controller", &[]),
    ("csi-external-health-monitor-agent", &[]),
    ("csi-snapshot-metadata", &[]),
    ("snapshot-conversion-webhook", &[]),
    ("snapshot-validation-webhook", &[]),
];

/// The last part of an image's repository, and its tag.
fn name_and_tag(image: &str) -> (&str, &str) {
    let image = image.split_once('@').map_or(image, |(image, _)| image);
    let last = image.rsplit_once('/').map_or(image, |(_, last)| last);
    last.split_once(':').unwrap_or((last, ""))
}

/// The sidecar that an image holds. Mirrors put their own words before its name, as in `mirrored-csi-attacher`.
pub fn of_image(image: &str) -> Option<&'static str> {
    let (name, _) = name_and_tag(image);
    let name = ["-amd64", "-arm64", "-rhel9"].iter().find_map(|suffix| name.strip_suffix(suffix)).unwrap_or(name);
    let ends_in = |known: &str| name.strip_suffix(known).is_some_and(|rest| rest.is_empty() || rest.ends_with('-'));
    PROGRAMS.iter().find(|(program, others)| ends_in(program) || others.iter().any(|it| ends_in(it))).map(|it| it.0)
}

/// The sidecar that a path names.
pub fn of_binary(path: &str) -> Option<&'static str> {
    let name = path.rsplit(['/', '\\']).next()?;
    let name = name.strip_suffix(".exe").unwrap_or(name);
    PROGRAMS.iter().map(|it| it.0).find(|program| *program == name)
}

/// The major version in a tag such as `v3.6.0-build.1`.
pub fn major_version(image: &str) -> Option<u32> {
    name_and_tag(image).1.trim_start_matches('v').split_once('.')?.0.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_image_is_recognised_from_any_mirror() {
        for (image, program, major) in [
            ("example.com/sig-storage/csi-provisioner:v5.1.0", Some(PROVISIONER), Some(5)),
            ("mirror:5000/csi-attacher@sha256:00", Some(ATTACHER), None),
            ("example.com/kubernetes-csi/external-resizer:v1.9.0-build-3", Some(RESIZER), Some(1)),
            ("mirrored-sig-storage-csi-node-driver-registrar:2.9.1", Some(REGISTRAR), Some(2)),
            ("example.com/livenessprobe-arm64:canary", Some("livenessprobe"), None),
            ("example.com/csi-provisioner/driver:v1.0", None, Some(1)),
            ("example.com/iscsi-provisioner", None, None),
        ] {
            assert_eq!((of_image(image), major_version(image)), (program, major), "{image}");
        }
    }
}
