{{- define "driver.controllerSelector" -}}
{{ include "driver.selector" . }}
app.kubernetes.io/component: controller
{{- end }}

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
              matchLabels: {{- include "driver.controllerSelector" . | nindent 16 }}
  topologySpreadConstraints:
    - topologyKey: topology.kubernetes.io/zone
      maxSkew: 1
      whenUnsatisfiable: ScheduleAnyway
      labelSelector:
        matchLabels: {{- include "driver.controllerSelector" . | nindent 10 }}
  containers: {{- include "outrigger.controllerContainers" . | nindent 4 }}
  volumes: {{- include "outrigger.controllerVolumes" . | nindent 4 }}
{{- end }}

{{- with .Values.controller }}
{{- if .enabled }}
{{- /* Both pods may run on one node, so with the host's network none of their ports may be the same. */}}
{{- if and .pod.hostNetwork $.Values.node.enabled $.Values.node.pod.hostNetwork }}
{{- $probe := $.Values.outrigger.livenessProbe }}
{{- $_ := set $probe "controllerPort" ($probe.controllerPort | default (sub $probe.port 1)) }}
{{- $names := include "outrigger.controllerNames" (dict "root" $ "onNode" false) | fromJsonArray }}
{{- $names = concat $names (list "controllerProbe") (include "outrigger.nodeNames" $ | fromJsonArray) }}
{{- include "outrigger.checkPorts" (dict "root" $ "names" $names "shared" "the host's network") }}
{{- end }}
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
{{- with .podDisruptionBudget }}
{{- /* A budget for a single replica would either block every drain or protect nothing. */}}
{{- if and .enabled (gt (int $.Values.controller.replicas) 1) }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "driver.metadata" (dict "root" $ "component" "controller") | nindent 2 }}
spec:
  maxUnavailable: {{ toJson .maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "driver.controllerSelector" $ | nindent 6 }}
{{- end }}
{{- end }}
---
{{ include "driver.account" (dict "root" $ "component" "controller" "annotations" .serviceAccountAnnotations) }}
{{ include "outrigger.rbac" $owner }}
{{- if and $.Values.journalPolicy.enabled (not $.Values.outrigger.provisioner.nodeDeployment) }}
---
{{ include "outrigger.journalPolicy" $owner }}
{{- end }}
{{- end }}
{{- end }}
