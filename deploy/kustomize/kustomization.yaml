# Swaps upstream's sidecars for Outrigger's, from whichever registry or mirror they come. Nothing else changes.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
images:
  - name: (.*/)?(csi-provisioner|kubernetes-csi/external-provisioner)
    newName: localhost/outrigger/csi-provisioner
    newTag: v0.1.0
  - name: (.*/)?(csi-attacher|kubernetes-csi/external-attacher)
    newName: localhost/outrigger/csi-attacher
    newTag: v0.1.0
  - name: (.*/)?(csi-resizer|kubernetes-csi/external-resizer)
    newName: localhost/outrigger/csi-resizer
    newTag: v0.1.0
  - name: (.*/)?csi-snapshotter
    newName: localhost/outrigger/csi-snapshotter
    newTag: v0.1.0
  - name: (.*/)?snapshot-controller
    newName: localhost/outrigger/snapshot-controller
    newTag: v0.1.0
  - name: (.*/)?(csi-node-driver-registrar|kubernetes-csi/node-driver-registrar)
    newName: localhost/outrigger/csi-node-driver-registrar
    newTag: v0.1.0
  - name: (.*/)?livenessprobe
    newName: localhost/outrigger/livenessprobe
    newTag: v0.1.0
