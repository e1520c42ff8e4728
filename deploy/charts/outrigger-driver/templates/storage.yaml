{{- $sidecars := .Values.outrigger }}
{{- $attaches := include "driver.runs" (dict "root" . "name" "attacher") | eq "true" }}
{{- $resizes := include "driver.runs" (dict "root" . "name" "resizer") | eq "true" }}
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: {{ include "outrigger.driverName" . | quote }}
  labels: {{- include "driver.labels" . | nindent 4 }}
{{- $spec := dict
  "attachRequired" $attaches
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
  {{- with .annotations | default dict | merge (.default | default false | ternary (dict "storageclass.kubernetes.io/is-default-class" "true") dict) }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- $class := dict "provisioner" $sidecars.driverName "allowVolumeExpansion" $resizes }}
{{- include "driver.overlay" (dict "base" $class "over" (omit . "name" "default" "annotations")) }}
{{ toYaml $class }}
{{- end }}
