# deploy/plugin/package fills in the address and the checksum of each archive.
apiVersion: krew.googlecontainertools.github.com/v1alpha2
kind: Plugin
metadata:
  name: outrigger
spec:
  version: v0.1.0
  homepage: HOMEPAGE
  shortDescription: Tell why a volume is stuck
  description: |
    Finds what blocks a pod, a claim, a PV, an attachment or a snapshot, with
    any CSI driver, and gives the safe remedy. Also tells whether a driver's
    sidecars can be swapped for Outrigger's.
  platforms:
    - {selector: {matchLabels: {os: linux, arch: amd64}}, bin: kubectl-outrigger, uri: URI, sha256: SHA256}
