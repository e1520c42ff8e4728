{{- define "driver.controllerDefaults" -}}
container:
  volumeMounts:
    - {name: socket-dir, mountPath: /csi}
pod:
  serviceAccountName: {{ include "driver.name" . }}-controller
  priorityClassName: system-cluster-critical
  nodeSelector: {kubernetes.io/os: linux}
  tolerations:
    - {key: CriticalAddonsOnly, operator: Exists}
  affinity:
    podAntiAffinity:
      preferredDuringSchedulingIgnoredDuringExecution:
        - weight: 100
          podAffinityTerm:
            topologyKey: kubernetes.io/hostname
            labelSelector:
              matchLabels:
                {{- include "driver.selector" . | nindent 16 }}
                app.kubernetes.io/component: controller
  containers: {{- include "outrigger.controllerContainers" . | nindent 4 }}
  volumes: {{- include "outrigger.controllerVolumes" . | nindent 4 }}
{{- end }}

{{- with .Values.controller }}
{{- if .enabled }}
{{- $name := printf "%s-controller" (include "driver.name" $) }}
{{- $owner := dict "root" $ "name" $name "serviceAccount" $name "labels" (include "driver.labels" $ | fromYaml) "extraClusterRules" .clusterRules }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "driver.metadata" (dict "root" $ "component" "controller") | nindent 2 }}
spec:
  replicas: {{ .replicas }}
  {{- if .pod.hostNetwork }}
  # A new pod cannot start beside an old one that has its ports.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  {{- end }}
  {{- include "driver.pods" (dict "root" $ "component" "controller" "settings" . "endpoint" "unix:///csi/csi.sock" "defaults" "driver.controllerDefaults") | nindent 2 }}
---
{{ include "driver.account" (dict "root" $ "component" "controller" "annotations" .serviceAccountAnnotations) }}
{{ include "outrigger.rbac" $owner }}
{{- if and $.Values.journalPolicy.enabled (not $.Values.outrigger.provisioner.nodeDeployment) }}
---
{{ include "outrigger.journalPolicy" $owner }}
{{- end }}
{{- end }}
{{- end }}
