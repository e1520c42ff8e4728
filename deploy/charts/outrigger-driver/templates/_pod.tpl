{{/*
A workload's selector and pod template. It takes root, component, settings and endpoint; and `defaults`, the name of a
template that gives the workload's own `container` and `pod`.
*/}}
{{- define "driver.pods" -}}
{{- $values := .root.Values -}}
{{- $defaults := include .defaults .root | fromYaml -}}
{{- with $defaults.Error }}{{ fail . }}{{ end -}}
{{- $container := include (eq .component "controller" | ternary "outrigger.controllerDriverProbes" "outrigger.driverProbes") .root | fromYaml | merge $defaults.container (dict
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
{{- include "driver.overlay" (dict "base" $pod "over" (deepCopy .settings.pod)) -}}
{{- include "driver.moveImages" (dict "root" .root "pod" $pod) -}}
selector:
  matchLabels:
    {{- include "driver.selector" .root | nindent 4 }}
    app.kubernetes.io/component: {{ .component }}
template:
  metadata:
    labels: {{- merge (dict "app.kubernetes.io/component" .component) (include "driver.labels" .root | fromYaml) .settings.podLabels | toYaml | nindent 6 }}
    annotations: {{- dict "kubectl.kubernetes.io/default-container" $container.name | merge (deepCopy .settings.podAnnotations) | toYaml | nindent 6 }}
  spec: {{- toYaml $pod | nindent 4 }}
{{- end }}

{{/* Moves every image of `pod` to global.imageRegistry. It takes root and pod. */}}
{{- define "driver.moveImages" -}}
{{- range $container := concat .pod.containers (.pod.initContainers | default list) -}}
{{- with .image }}{{ $_ := set $container "image" (include "outrigger.inRegistry" (dict "root" $.root "image" .)) }}{{ end -}}
{{- end -}}
{{- end }}

{{/* Changes `base`, by the rules in values.yaml. Sprig's merge would not let false, zero or an empty list win. */}}
{{- define "driver.overlay" -}}
{{- range $key, $value := .over -}}
{{- $old := get $.base $key -}}
{{- if has $key (list "env" "volumeMounts" "containers" "volumes") -}}
{{- $items := $old | default list -}}
{{- range $new := $value -}}
{{- $same := dict -}}
{{- range $items }}{{ if eq (.mountPath | default .name) ($new.mountPath | default $new.name) }}{{ $same = . }}{{ end }}{{ end -}}
{{- if and $same (eq $key "containers") -}}
{{- include "driver.overlay" (dict "base" $same "over" $new) -}}
{{- else -}}
{{- $items = append (without $items $same) $new -}}
{{- end -}}
{{- end -}}
{{- $_ := set $.base $key $items -}}
{{- else if and (has $key (list "nodeSelector" "securityContext")) $old (kindIs "map" $value) -}}
{{- include "driver.overlay" (dict "base" $old "over" $value) -}}
{{- else -}}
{{- $_ := set $.base $key $value -}}
{{- end -}}
{{- end -}}
{{- end }}
