# A driver whose storage is local to each node. It has no controller's pod: each node serves its own volumes.
outrigger:
  driverName: local.example.com
  features:
    capacity: true
  provisioner:
    nodeDeployment: true
  resizer:
    nodeDeployment: true
  snapshotter:
    enabled: true
    nodeDeployment: true
driver:
  image: example/local-driver:1.0
storageClasses:
  - name: local
    volumeBindingMode: WaitForFirstConsumer
controller:
  enabled: false
node:
  container:
    args: [--endpoint=$(CSI_ENDPOINT), --node=$(NODE_NAME)]
snapshotController:
  enabled: true
journalPolicy:
  enabled: true
