# A chart that depends on this one sets these under the key `outrigger`.

# The name that the driver gives in GetPluginInfo. Required. The sidecars exit if the driver gives another.
driverName: ""
kubeletDir: /var/lib/kubelet
logLevel: 0

# The image that holds all the binaries.
image:
  repository: localhost/outrigger
  # Empty: this chart's appVersion.
  tag: ""
  # Overrides the tag.
  digest: ""
  pullPolicy: IfNotPresent

# Of each Linux sidecar. If the driver does not run as root, give its runAsUser here. On a node the sidecars stay root,
# which the kubelet's folders need; there such a driver's socket needs the capability DAC_OVERRIDE.
securityContext:
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities:
    drop: [ALL]

# Each sets the sidecars' flags and grants the rules that it needs.
features:
  # Read Nodes and CSINodes, to tell the driver where a volume must be reachable.
  topology: true
  # Read the Secrets that StorageClasses and VolumeSnapshotClasses name, in any namespace.
  secrets: false
  # Fill volumes from VolumeSnapshots. Enabling the snapshotter implies this.
  snapshots: false
  # Let the snapshotter and the snapshot controller serve VolumeGroupSnapshots.
  groupSnapshots: false
  # Allow a source in another namespace, by ReferenceGrant.
  crossNamespaceSources: false
  # Publish CSIStorageCapacity objects, owned by the controller's Deployment or, with nodeDeployment, by each node's pod.
  capacity: false
  # Honour VolumeAttributesClasses. Without it, a new claim that names one fails.
  attributesClasses: false
  # Read pods, for a driver that cannot grow a volume while it is in use.
  offlineExpansion: false

# `args` come last, so they override the chart's. The memory requests are about what the benchmark shows for 10,000
# volumes, and the limits over three times that for 50,000.
provisioner:
  enabled: true
  # Run beside the driver on each node, and not in the controller's pod: for storage that is local to its node.
  nodeDeployment: false
  # Keys of a claim's labels and annotations that CreateVolume gets. A key may end in `*`. The claim's author sets them.
  claimLabels: []
  claimAnnotations: []
  # Delete an orphan's volume once its PV is this old, such as 720h. Empty: never.
  deleteOrphansAfter: ""
  # How often the driver's volumes are compared with the PVs, such as 1h. Empty: never.
  auditVolumesInterval: ""
  port: 8080
  args: []
  resources:
    requests: {cpu: 10m, memory: 16Mi}
    limits: {memory: 128Mi}

# Turn it off only for a driver without ControllerPublishVolume.
attacher:
  enabled: true
  port: 8081
  args: []
  resources:
    requests: {cpu: 10m, memory: 16Mi}
    limits: {memory: 128Mi}

# Turn it off for a driver that can neither grow nor modify volumes.
resizer:
  enabled: true
  # As for the provisioner.
  nodeDeployment: false
  port: 8082
  args: []
  resources:
    requests: {cpu: 10m, memory: 16Mi}
    limits: {memory: 128Mi}

# For a driver with CREATE_DELETE_SNAPSHOT. The cluster also needs the snapshot CRDs, and one snapshot controller.
snapshotter:
  enabled: false
  # As for the provisioner.
  nodeDeployment: false
  port: 8083
  args: []
  resources:
    requests: {cpu: 10m, memory: 16Mi}
    limits: {memory: 128Mi}

# For the template outrigger.snapshotControllerContainer.
snapshotController:
  port: 8084
  args: []
  resources:
    requests: {cpu: 10m, memory: 16Mi}
    limits: {memory: 256Mi}

# On a node, most of the limit is for the container runtime's start-up.
registrar:
  port: 9809
  args: []
  resources:
    requests: {cpu: 1m, memory: 4Mi}
    limits: {memory: 32Mi}

livenessProbe:
  enabled: true
  port: 9808
  # Its port in the controller's pod, for when that and the node's pod both use the host's network. 0: the same port.
  controllerPort: 0
  args: []
  resources:
    requests: {cpu: 1m, memory: 4Mi}
    limits: {memory: 32Mi}

# HostProcess containers. They share the ports and the `args` above.
windows:
  kubeletDir: C:\var\lib\kubelet
  image:
    # Empty: the Linux repository, and its tag with `-windows`.
    repository: ""
    tag: ""
    digest: ""
  resources:
    requests: {cpu: 1m, memory: 16Mi}
