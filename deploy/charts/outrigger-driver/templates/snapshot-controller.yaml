{{- define "driver.snapshotControllerPod" -}}
serviceAccountName: {{ include "driver.name" . }}-snapshot-controller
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
              {{- include "driver.selector" . | nindent 14 }}
              app.kubernetes.io/component: snapshot-controller
# It has no socket to open, so any user will do.
securityContext:
  runAsNonRoot: true
  runAsUser: 65534
  seccompProfile: {type: RuntimeDefault}
imagePullSecrets: {{- toYaml .Values.imagePullSecrets | nindent 2 }}
containers: {{- include "outrigger.snapshotControllerContainer" . | nindent 2 }}
{{- end }}

{{- with .Values.snapshotController }}
{{- if .enabled }}
{{- if include "driver.lacks" (dict "root" $ "kind" "snapshot.storage.k8s.io/v1/VolumeSnapshot") }}
{{- fail (printf "snapshotController.enabled needs the snapshot CRDs, which the cluster lacks: %s" (include "driver.installCrds" $)) }}
{{- end }}
{{- $lacksGroups := $.Values.outrigger.features.groupSnapshots }}
{{- range list "v1" "v1beta2" }}
{{- $lacksGroups = and $lacksGroups (include "driver.lacks" (dict "root" $ "kind" (printf "groupsnapshot.storage.k8s.io/%s/VolumeGroupSnapshot" .))) }}
{{- end }}
{{- if $lacksGroups }}
{{- fail (printf "outrigger.features.groupSnapshots needs the group snapshot CRDs, which the cluster lacks: %s" (include "driver.installCrds" $)) }}
{{- end }}
{{- $name := printf "%s-snapshot-controller" (include "driver.name" $) }}
{{- $component := dict "app.kubernetes.io/component" "snapshot-controller" }}
{{- $pod := include "driver.snapshotControllerPod" $ | fromYaml }}
{{- with $pod.Error }}{{ fail . }}{{ end }}
{{- /* A runAsUser of 0 in outrigger.securityContext is meant for the driver's socket, and would not start here. */}}
{{- $container := first $pod.containers }}
{{- $_ := set $container "securityContext" (omit $container.securityContext "runAsUser" "runAsGroup" "runAsNonRoot") }}
{{- include "driver.overlay" (dict "base" $pod "over" (deepCopy .pod)) }}
{{- include "driver.moveImages" (dict "root" $ "pod" $pod) }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "driver.metadata" (dict "root" $ "component" "snapshot-controller") | nindent 2 }}
spec:
  replicas: {{ .replicas }}
  selector:
    matchLabels: {{- merge (include "driver.selector" $ | fromYaml) $component | toYaml | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "driver.labels" $ | fromYaml) $component .podLabels | toYaml | nindent 8 }}
      annotations: {{- toYaml .podAnnotations | nindent 8 }}
    spec: {{- toYaml $pod | nindent 6 }}
---
{{ include "driver.account" (dict "root" $ "component" "snapshot-controller") }}
{{ include "outrigger.snapshotControllerRbac" (dict "root" $ "name" $name "serviceAccount" $name "labels" (include "driver.labels" $ | fromYaml)) }}
{{- end }}
{{- end }}
