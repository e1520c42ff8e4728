# A cloud disk driver with every option on.
outrigger:
  driverName: cloud.example.com
  features:
    secrets: true
    snapshots: true
    groupSnapshots: true
    crossNamespaceSources: true
    capacity: true
    attributesClasses: true
    offlineExpansion: true
  provisioner:
    claimLabels: [team, billing.example.com/*]
    claimAnnotations: [example.com/backup]
    deleteOrphansAfter: 720h
    auditVolumesInterval: 1h
    args: [--default-fstype=ext4, --extra-create-metadata]
  attacher:
    args: [--timeout=2m]
  resizer:
    args: [--resize-timeout=2m, --modify-timeout=5m]
  snapshotter:
    enabled: true
    args: [--extra-create-metadata]
  snapshotController:
    args: [--worker-threads=20]
driver:
  image: example/cloud-driver:1.0
imagePullSecrets:
  - name: pull
csiDriver:
  ephemeral: true
  spec:
    fsGroupPolicy: File
storageClasses:
  - name: cloud
    default: true
    volumeBindingMode: WaitForFirstConsumer
    parameters:
      csi.storage.k8s.io/provisioner-secret-name: account
      csi.storage.k8s.io/provisioner-secret-namespace: ${pvc.namespace}
  - name: cloud-kept
    reclaimPolicy: Retain
    allowVolumeExpansion: false
    mountOptions: [noatime]
    annotations: {example.com/tier: archive}
volumeSnapshotClasses:
  - name: cloud
    default: true
    deletionPolicy: Delete
    parameters:
      csi.storage.k8s.io/snapshotter-secret-name: account
      csi.storage.k8s.io/snapshotter-secret-namespace: ${volumesnapshot.namespace}
  - name: cloud-backups
    deletionPolicy: Retain
    labels: {example.com/backups: "true"}
controller:
  container:
    args: [controller, --endpoint=$(CSI_ENDPOINT)]
    env:
      - {name: REGION, value: north}
  pod:
    hostNetwork: true
    nodeSelector: {pool: system}
  podLabels: {example.com/identity: "true"}
  serviceAccountAnnotations: {example.com/role: disks}
  clusterRules:
    - {apiGroups: [""], resources: [nodes], verbs: [get]}
node:
  updateStrategy: {type: OnDelete}
  container:
    args: [node, --endpoint=$(CSI_ENDPOINT)]
    volumeMounts:
      - {name: devices, mountPath: /dev}
  pod:
    volumes:
      - {name: devices, hostPath: {path: /dev}}
  clusterRules:
    - {apiGroups: [""], resources: [nodes], verbs: [get]}
windows:
  enabled: true
  container:
    image: example/cloud-driver:1.0-windows
    command: [driver.exe, node, --endpoint=$(CSI_ENDPOINT)]
snapshotController:
  enabled: true
  pod:
    nodeSelector: {pool: system}
monitoring:
  podMonitor: true
  alerts: true
  dashboard: true
  labels: {release: prometheus}
preflight:
  enabled: true
journalPolicy:
  enabled: true
