{{- $sidecars := .Values.outrigger }}
{{- $hasController := .Values.controller.enabled }}
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: {{ include "outrigger.driverName" . | quote }}
  labels: {{- include "driver.labels" . | nindent 4 }}
{{- $spec := dict
  "attachRequired" (and $hasController $sidecars.attacher.enabled)
  "storageCapacity" $sidecars.features.capacity
  "podInfoOnMount" .Values.csiDriver.ephemeral
  "volumeLifecycleModes" (.Values.csiDriver.ephemeral | ternary (list "Persistent" "Ephemeral") (list "Persistent")) }}
{{- include "driver.overlay" (dict "base" $spec "over" .Values.csiDriver.spec) }}
spec: {{- toYaml $spec | nindent 2 }}
{{- range .Values.storageClasses }}
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: {{ .name | quote }}
  labels: {{- include "driver.labels" $ | nindent 4 }}
  {{- if .default }}
  annotations: {storageclass.kubernetes.io/is-default-class: "true"}
  {{- end }}
{{- $class := dict "provisioner" $sidecars.driverName "allowVolumeExpansion" (and $hasController $sidecars.resizer.enabled) }}
{{- include "driver.overlay" (dict "base" $class "over" (omit . "name" "default")) }}
{{ toYaml $class }}
{{- end }}
