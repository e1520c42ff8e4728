//! The provisioner's flags and environment.

use std::time::Duration;

use anyhow::ensure;
use outrigger_common::{
    cluster::api::Rate,
    controller, driver,
    environment::Environment,
    process::{
        Fatal,
        flags::{Flags, Gate},
    },
};

use crate::intent::{Naming, claim_metadata::KeyPatterns, topology::Rules};

pub const TOPOLOGY: Gate = Gate::stable("Topology", "Tell the driver where a volume must be reachable.");
pub const ATTRIBUTES: Gate = Gate::stable("VolumeAttributesClass", "Pass a claim's attributes class to the driver.");
pub const CROSS_NAMESPACE: Gate =
    Gate::alpha("CrossNamespaceVolumeDataSource", "Allow sources in other namespaces, by ReferenceGrant.");

/// Upstream's exit code for a failed start.
pub const EXIT_CODE: u8 = 255;

pub struct Options {
    pub driver: driver::Options,
    pub common: controller::Options,
    pub workers: usize,
    pub volumes: Volumes,
    pub journal: bool,
    /// None is never.
    pub delete_orphans_after: Option<Duration>,
    pub cloning_workers: usize,
    pub sweep_interval: Duration,
    /// Zero is never.
    pub audit_interval: Duration,
    pub capacity: Option<Capacity>,
    pub node_deployment: bool,
    pub node_election: Option<NodeElection>,
}

/// How requests and PVs are made.
#[derive(Clone, Default)]
pub struct Volumes {
    pub naming: Naming,
    pub default_fs_type: String,
    pub extra_metadata: bool,
    pub claim_labels: KeyPatterns,
    pub claim_annotations: KeyPatterns,
    pub marks_read_only: bool,
    pub guards_volume_mode: bool,
    pub topology: Rules,
}

#[derive(Clone)]
pub struct Capacity {
    pub workers: usize,
    pub poll_interval: Duration,
    pub for_immediate_binding: bool,
    pub owner_level: i32,
    qps: f64,
    burst: i32,
}

/// How long a node waits before it takes a claim that binds at once.
#[derive(Clone, Copy)]
pub struct NodeElection {
    pub base_delay: Duration,
    pub max_delay: Duration,
}

impl Options {
    pub fn read(flags: &mut Flags) -> Self {
        let driver = driver::Options::read(flags, "timeout", Duration::from_secs(10));
        let mut common = controller::Options::read(flags, &[TOPOLOGY, ATTRIBUTES, CROSS_NAMESPACE]);
        common.credentials.kubeconfig = Environment::PROCESS.variable("KUBECONFIG").or(common.credentials.kubeconfig);
        flags.without_effect("enable-pprof", false, "this is not a Go program");

        flags.group("Provisioning");
        let workers =
            flags.get("worker-threads", 100, "How many claims are reconciled at once, and separately how many PVs.");
        let volumes = Volumes::read(flags);
        let journal = flags.get(
            "journal",
            true,
            "Record each volume in a Lease before creating it, so that none is lost from sight.",
        );
        let help = "Delete the volume of an unused orphan PV at this age, if its StorageClass said Delete; 0 is never.";
        let delete_orphans_after =
            Some(flags.get("delete-orphans-after", Duration::ZERO, help)).filter(|age| !age.is_zero());
        let cloning_workers =
            flags.get("cloning-protection-threads", 1, "How many clone sources have their finalizer removed at once.");
        let sweep = "How often snapshots are searched for finalizers that are no longer needed; 0 is never.";
        let sweep_interval = flags.get("snapshot-orphan-sweep-interval", Duration::from_mins(5), sweep);
        let audit = "How often to report volumes that no PV names, and PVs whose volume is gone; 0 is never.";
        let audit_interval = flags.get("audit-volumes-interval", Duration::ZERO, audit);

        flags.group("Capacity");
        let publishes = flags.get("enable-capacity", false, "Publish CSIStorageCapacity objects in $NAMESPACE.");
        let capacity = Capacity::read(flags);

        flags.group("One provisioner on each node");
        let node_deployment = flags.get("node-deployment", false, "Serve only the claims and volumes of $NODE_NAME.");
        let competes = flags.get(
            "node-deployment-immediate-binding",
            true,
            "Compete for the claims of StorageClasses with immediate binding.",
        );
        let node_election = NodeElection {
            base_delay: flags.get(
                "node-deployment-base-delay",
                Duration::from_secs(20),
                "Longest wait before a node first tries to take such a claim.",
            ),
            max_delay: flags.get(
                "node-deployment-max-delay",
                Duration::from_mins(1),
                "Longest wait before a node tries again to take it.",
            ),
        };
        let (capacity, node_election) =
            (publishes.then_some(capacity), (node_deployment && competes).then_some(node_election));
        Self {
            driver,
            common,
            workers,
            volumes,
            journal,
            delete_orphans_after,
            cloning_workers,
            sweep_interval,
            audit_interval,
            capacity,
            node_deployment,
            node_election,
        }
    }

    /// Fails for a command line on which the program exits.
    pub fn check(&self, environment: Environment) -> Result<(), Fatal> {
        let fatal = |error| Fatal::with_code(EXIT_CODE, error);
        self.check_own_flags().map_err(fatal)?;
        Variables::read(self, environment).map_err(fatal)?;
        controller::check_driver(&self.driver, environment)?;
        self.common.check(EXIT_CODE)
    }

    fn check_own_flags(&self) -> anyhow::Result<()> {
        let length = self.volumes.naming.length;
        ensure!((-1..=32).contains(&length), "--volume-name-uuid-length must be from -1 to 32, not {length}");
        self.capacity.as_ref().map(Capacity::rate).transpose().map(drop)
    }
}

impl Volumes {
    fn read(flags: &mut Flags) -> Self {
        Self {
            naming: Naming {
                prefix: flags.get("volume-name-prefix", "pvc".to_owned(), "Prefix of each volume's name."),
                length: flags.get(
                    "volume-name-uuid-length",
                    -1,
                    "Digits of the claim's UID in the name; -1 is all of it.",
                ),
            },
            default_fs_type: flags.get("default-fstype", String::new(), "Filesystem for classes that name none."),
            extra_metadata: flags.get(
                "extra-create-metadata",
                false,
                "Add the claim's and the PV's names to the parameters.",
            ),
            claim_labels: flags.get(
                "claim-labels",
                KeyPatterns::default(),
                "Labels of a claim to add to the parameters, as csi.storage.k8s.io/pvc/label/KEY. A key may end in *.",
            ),
            claim_annotations: flags.get(
                "claim-annotations",
                KeyPatterns::default(),
                "Annotations of a claim to add, as csi.storage.k8s.io/pvc/annotation/KEY. A key may end in *.",
            ),
            marks_read_only: flags.get("controller-publish-readonly", false, "Mark ReadOnlyMany PVs as read-only."),
            guards_volume_mode: flags.get(
                "prevent-volume-mode-conversion",
                true,
                "Refuse to restore a snapshot into another volume mode, unless its content allows that.",
            ),
            topology: Rules {
                strict: flags.get("strict-topology", false, "With a selected node, offer only that node's topology."),
                immediate: flags.get(
                    "immediate-topology",
                    true,
                    "With no selected node, offer the cluster's topologies.",
                ),
            },
        }
    }
}

impl Capacity {
    fn read(flags: &mut Flags) -> Self {
        Self {
            workers: flags.get("capacity-threads", 1, "How many CSIStorageCapacity objects are refreshed at once."),
            poll_interval: flags.get(
                "capacity-poll-interval",
                Duration::from_mins(1),
                "How often all CSIStorageCapacity objects are refreshed.",
            ),
            for_immediate_binding: flags.get(
                "capacity-for-immediate-binding",
                false,
                "Publish capacity for StorageClasses with immediate binding too.",
            ),
            owner_level: flags.get(
                "capacity-ownerref-level",
                1,
                "Owner references to follow from the pod $POD_NAME to the capacity objects' owner; negative is no owner.",
            ),
            qps: flags.get(
                "kube-api-capacity-qps",
                1.,
                "API requests a second for capacity objects. Negative: no fixed rate.",
            ),
            burst: flags.get("kube-api-capacity-burst", 5, "API requests for capacity objects that may be sent at once."),
        }
    }

    pub fn rate(&self) -> anyhow::Result<Option<Rate>> {
        Rate::from_flags(self.qps, self.burst)
    }
}

/// The variables that the given flags call for.
#[derive(Default)]
pub struct Variables {
    pub node: Option<String>,
    pub capacity_namespace: String,
    pub pod: Option<String>,
}

impl Variables {
    pub fn read(options: &Options, environment: Environment) -> anyhow::Result<Self> {
        let mut variables = Self { node: environment.node_name(options.node_deployment)?, ..Self::default() };
        if let Some(capacity) = &options.capacity {
            variables.capacity_namespace = environment.required_by("--enable-capacity", "NAMESPACE")?;
            if capacity.owner_level >= 0 {
                variables.pod = Some(environment.required_by("--enable-capacity", "POD_NAME")?);
            }
        }
        Ok(variables)
    }
}
