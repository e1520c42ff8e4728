{{- $monitoring := .Values.monitoring }}
{{- $object := dict "root" . "component" "sidecars" "labels" $monitoring.labels }}
{{- if $monitoring.podMonitor }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{- include "driver.metadata" $object | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "driver.selector" . | nindent 6 }}
  podMetricsEndpoints: {{- include "outrigger.metricsEndpoints" . | nindent 4 }}
{{- end }}
{{- if $monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "driver.metadata" $object | nindent 2 }}
# Narrowed to the PodMonitor's job, so that two releases do not both alert on one driver.
{{- $job := printf "job=\"%s/%s-sidecars\"" .Release.Namespace (include "driver.name" .) }}
{{- $docs := printf "runbook_url: %s/" ($monitoring.docsURL | default "docs" | trimSuffix "/") }}
spec: {{- .Files.Get "files/rules.yaml" | replace "job!=\"\"" $job | replace "runbook_url: docs/" $docs | fromYaml | toYaml | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "driver.metadata" (dict "root" . "component" "dashboard" "labels" (dict "grafana_dashboard" "1" | merge (deepCopy $monitoring.labels))) | nindent 2 }}
data:
  outrigger.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
