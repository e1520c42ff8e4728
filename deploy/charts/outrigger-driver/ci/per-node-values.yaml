# A driver whose storage is local to each node. It has no controller's pod: each node makes and grows its own volumes.
outrigger:
  driverName: local.example.com
  features:
    capacity: true
  provisioner:
    nodeDeployment: true
  resizer:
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
journalPolicy:
  enabled: true
