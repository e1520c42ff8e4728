# The sidecars. The library chart's values.yaml has the rest of this block.
outrigger:
  # The name that the driver gives in GetPluginInfo. Required.
  driverName: ""

# The driver's container gets $CSI_ENDPOINT, where it must listen, and $NODE_NAME.
driver:
  # Required.
  image: ""
  pullPolicy: IfNotPresent

imagePullSecrets: []

# `global.imageRegistry` replaces the registry of every image, the driver's and your own containers' too.

# The label app.kubernetes.io/name. Workloads select by it, so it cannot change in an upgrade. Empty: the chart's name.
nameOverride: ""
# What the objects' names begin with. Empty: the release's name.
fullnameOverride: ""
# For every object and pod.
commonLabels: {}

# Roles of your own let the sidecars read the Secrets that `storageClasses` name, so the chart need not check that.
secretsGrantedElsewhere: false

csiDriver:
  # Also serve volumes that are written inline in a pod.
  ephemeral: false
  # Further fields of the CSIDriver's spec, such as fsGroupPolicy.
  spec: {}

# Each has a `name`, and may have `default`, `annotations` and any of a StorageClass's own fields.
storageClasses: []

# Each has a `name` and a `deletionPolicy`, and may have `default`, `annotations`, `labels` and `parameters`. They need
# outrigger.snapshotter.enabled, and the snapshot CRDs.
volumeSnapshotClasses: []

# In each of the next three, `container` has fields of the driver's container, and `pod` fields of the pod's spec. Each
# replaces the chart's, but env, volumeMounts, volumes, nodeSelector and securityContext are merged with the chart's. So
# is `containers`, where one with a sidecar's name changes that sidecar by these same rules.
controller:
  enabled: true
  # They prefer different nodes and zones. `pod.affinity` and `pod.topologySpreadConstraints` replace that.
  replicas: 2
  # It is made only for more than one replica.
  podDisruptionBudget:
    enabled: true
    maxUnavailable: 1
  container: {}
  pod: {}
  podLabels: {}
  podAnnotations: {}
  serviceAccountAnnotations: {}
  # What the driver itself, or a container that you add, needs in the whole cluster.
  clusterRules: []

node:
  enabled: true
  updateStrategy: {}
  container: {}
  pod: {}
  podLabels: {}
  podAnnotations: {}
  serviceAccountAnnotations: {}
  clusterRules: []

# HostProcess pods, with the node's account. `container.image` is required.
windows:
  enabled: false
  updateStrategy: {}
  container: {}
  pod: {}
  podLabels: {}
  podAnnotations: {}

# WARNING: a cluster must have only one snapshot controller, and many come with one. It serves every driver, so removing
# this release would stop all snapshots. It needs the snapshot CRDs. Its flags are in outrigger.snapshotController.
snapshotController:
  enabled: false
  replicas: 2
  # As above.
  pod: {}
  podLabels: {}
  podAnnotations: {}

monitoring:
  # These two need the Prometheus Operator, and the alerts need the PodMonitor.
  podMonitor: false
  alerts: false
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard: false
  # Where Outrigger's docs folder can be browsed, for each alert's runbook_url.
  docsURL: ""
  # For all three, to match your Prometheus's selectors.
  labels: {}

# Run csi-preflight before each upgrade, and stop if this driver's in-tree volumes are not ready for migration.
preflight:
  enabled: false

# Let only the provisioner's account write its journal. It needs Kubernetes 1.30.
journalPolicy:
  enabled: false
