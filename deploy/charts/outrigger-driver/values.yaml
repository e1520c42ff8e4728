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

csiDriver:
  # Also serve volumes that are written inline in a pod.
  ephemeral: false
  # Further fields of the CSIDriver's spec, such as fsGroupPolicy.
  spec: {}

# Each has a `name`, and may have `default` and any of a StorageClass's own fields.
storageClasses: []

# In each of the next three, `container` is merged over the driver's container and `pod` over the pod's spec. Their
# env, volumeMounts, containers and volumes are added to the chart's.
controller:
  enabled: true
  replicas: 2
  container: {}
  pod: {}
  podAnnotations: {}
  serviceAccountAnnotations: {}
  # What the driver itself, or a container that you add, needs in the whole cluster.
  clusterRules: []

node:
  enabled: true
  container: {}
  pod: {}
  podAnnotations: {}
  serviceAccountAnnotations: {}
  clusterRules: []

# HostProcess pods, with the node's account. `container.image` is required.
windows:
  enabled: false
  container: {}
  pod: {}
  podAnnotations: {}

monitoring:
  # These two need the Prometheus Operator, and the alerts need the PodMonitor.
  podMonitor: false
  alerts: false
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard: false
  # For all three, to match your Prometheus's selectors.
  labels: {}

# Run csi-preflight before each upgrade, and stop if the cluster is not ready for migration.
preflight:
  enabled: false

# Let only the controller's account write the provisioner's journal. It needs Kubernetes 1.30.
journalPolicy:
  enabled: false
