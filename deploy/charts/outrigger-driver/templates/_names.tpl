{{/* As another chart's dependency, it may be there twice, under two aliases. */}}
{{- define "driver.name" -}}
{{ .Values.fullnameOverride | default (.Chart.IsRoot | ternary .Release.Name (printf "%s-%s" .Release.Name (include "driver.chartName" .))) }}
{{- end }}

{{- define "driver.chartName" -}}
{{ .Values.nameOverride | default .Chart.Name }}
{{- end }}

{{/* commonLabels cannot replace those that a workload's selector has. */}}
{{- define "driver.labels" -}}
{{- $own := dict "app.kubernetes.io/version" .Chart.AppVersion "app.kubernetes.io/managed-by" .Release.Service -}}
{{- merge (include "driver.selector" . | fromYaml) (.Values.commonLabels | default dict) $own | toYaml -}}
{{- end }}

{{- define "driver.selector" -}}
app.kubernetes.io/name: {{ include "driver.chartName" . | quote }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Not empty if the sidecar `name` is on, and so is the pod that it is in. It takes root and name. */}}
{{- define "driver.runs" -}}
{{- $values := .root.Values -}}
{{- $settings := get $values.outrigger .name | default dict -}}
{{- $workload := $settings.nodeDeployment | default false | ternary $values.node $values.controller -}}
{{- if and $settings.enabled $workload.enabled }}true{{ end -}}
{{- end }}

{{/* The metadata of a namespaced object. It takes root and component; and labels and annotations. */}}
{{- define "driver.metadata" -}}
name: {{ include "driver.name" .root }}-{{ .component }}
namespace: {{ .root.Release.Namespace | quote }}
labels: {{- include "driver.labels" .root | fromYaml | merge (deepCopy (.labels | default dict)) | toYaml | nindent 2 }}
{{- with .annotations }}
annotations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* An account, with a role in the whole cluster if there are rules. It takes root, component, annotations and rules; and roleAnnotations. */}}
{{- define "driver.account" -}}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "driver.metadata" . | nindent 2 }}
{{- if .rules }}
{{- $release := .root.Release }}
{{- $name := printf "%s-%s-%s" $release.Namespace (include "driver.name" .root) .component }}
{{- $metadata := dict "name" $name "labels" (include "driver.labels" .root | fromYaml) "annotations" (.roleAnnotations | default dict) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{- toYaml $metadata | nindent 2 }}
rules: {{- toYaml .rules | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {{- toYaml $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name | quote }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "driver.name" .root }}-{{ .component }}, namespace: {{ $release.Namespace | quote }}}
{{- end }}
{{- end }}

{{/*
Not empty if the cluster is known to lack the CRD of `kind`, as in snapshot.storage.k8s.io/v1/VolumeSnapshot. It takes
root and kind. Without a cluster, as in `helm template`, Helm knows no kind at all, not even Deployment.
*/}}
{{- define "driver.lacks" -}}
{{- $served := .root.Capabilities.APIVersions -}}
{{- if and ($served.Has "apps/v1/Deployment") (not ($served.Has .kind)) }}true{{ end -}}
{{- end }}

{{- define "driver.installCrds" -}}
install them from client/config/crd in https://github.com/kubernetes-csi/external-snapshotter
{{- end }}

{{/* Not empty if one of `rules` lets the Secret `name` be read. A name with a template may become any that a rule lists. */}}
{{- define "driver.grantsSecret" -}}
{{- range .rules -}}
{{- $groups := .apiGroups | default list -}}
{{- $resources := .resources | default list -}}
{{- $isNamed := or (not .resourceNames) (has $.name (.resourceNames | default list)) (contains "${" $.name) -}}
{{- if and (or (has "" $groups) (has "*" $groups)) (or (has "secrets" $resources) (has "*" $resources)) (or (has "get" .verbs) (has "*" .verbs)) $isNamed }}true{{ end -}}
{{- end -}}
{{- end }}
