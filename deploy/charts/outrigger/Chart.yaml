apiVersion: v2
name: outrigger
description: Outrigger's CSI sidecars, as templates for a driver's own chart
type: library
version: 0.1.0
appVersion: v0.1.0
