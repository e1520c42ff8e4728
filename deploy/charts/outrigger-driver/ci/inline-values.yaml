# A driver with no controller, whose volumes are written inline in pods.
outrigger:
  driverName: scratch.example.com
  livenessProbe:
    enabled: false
driver:
  image: example/scratch-driver:1.0
csiDriver:
  ephemeral: true
controller:
  enabled: false
node:
  container:
    args: [--endpoint=$(CSI_ENDPOINT), --node=$(NODE_NAME)]
