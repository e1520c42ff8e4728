{{/*
A workload's selector and pod template. It takes root, component, settings and endpoint; and `defaults`, the name of a
template that gives the workload's own `container` and `pod`.
*/}}
{{- define "driver.pods" -}}
{{- $values := .root.Values -}}
{{- $defaults := include .defaults .root | fromYaml -}}
{{- with $defaults.Error }}{{ fail . }}{{ end -}}
{{- $container := include "outrigger.driverProbes" .root | fromYaml | merge $defaults.container (dict
  "name" "driver" "image" $values.driver.image "imagePullPolicy" $values.driver.pullPolicy
  "terminationMessagePolicy" "FallbackToLogsOnError"
  "env" (list
    (dict "name" "CSI_ENDPOINT" "value" .endpoint)
    (dict "name" "NODE_NAME" "valueFrom" (dict "fieldRef" (dict "fieldPath" "spec.nodeName"))))) -}}
{{- include "driver.overlay" (dict "base" $container "over" .settings.container) -}}
{{- $_ := required "driver.image is required: the image of the CSI driver" $container.image -}}
{{- $pod := $defaults.pod -}}
{{- $_ := set $pod "containers" (prepend $pod.containers $container) -}}
{{- $_ := set $pod "imagePullSecrets" $values.imagePullSecrets -}}
{{- include "driver.overlay" (dict "base" $pod "over" .settings.pod) -}}
selector:
  matchLabels:
    {{- include "driver.selector" .root | nindent 4 }}
    app.kubernetes.io/component: {{ .component }}
template:
  metadata:
    labels:
      {{- include "driver.labels" .root | nindent 6 }}
      app.kubernetes.io/component: {{ .component }}
    annotations: {{- dict "kubectl.kubernetes.io/default-container" $container.name | merge (deepCopy .settings.podAnnotations) | toYaml | nindent 6 }}
  spec: {{- toYaml $pod | nindent 4 }}
{{- end }}

{{/* Changes `base`. Sprig's merge would not let false, zero or an empty list win. */}}
{{- define "driver.overlay" -}}
{{- range $key, $value := .over -}}
{{- if has $key (list "env" "volumeMounts" "containers" "volumes") -}}
{{- $names := list -}}
{{- range $value }}{{ $names = append $names (.mountPath | default .name) }}{{ end -}}
{{- $kept := list -}}
{{- range get $.base $key | default list -}}
{{- if not (has (.mountPath | default .name) $names) }}{{ $kept = append $kept . }}{{ end -}}
{{- end -}}
{{- $_ := set $.base $key (concat $kept $value) -}}
{{- else if and (eq $key "nodeSelector") $value -}}
{{- $_ := set $.base $key (merge (deepCopy $value) $.base.nodeSelector) -}}
{{- else -}}
{{- $_ := set $.base $key $value -}}
{{- end -}}
{{- end -}}
{{- end }}
