apiVersion: v2
name: outrigger-driver
description: Installs any CSI driver with Outrigger's sidecars, from values alone
type: application
version: 0.1.0
appVersion: v0.1.0
dependencies:
  - name: outrigger
    version: 0.1.0
