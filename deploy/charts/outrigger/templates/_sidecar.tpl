{{/* The image with all the Linux binaries. */}}
{{- define "outrigger.image" -}}
{{- $image := .Values.outrigger.image -}}
{{- include "outrigger.reference" (dict "root" . "repository" $image.repository "tag" (include "outrigger.tag" .) "digest" $image.digest) -}}
{{- end }}

{{- define "outrigger.windowsImage" -}}
{{- $image := .Values.outrigger.windows.image -}}
{{- $repository := $image.repository | default .Values.outrigger.image.repository -}}
{{- $tag := $image.tag | default (printf "%s-windows" (include "outrigger.tag" .)) -}}
{{- include "outrigger.reference" (dict "root" . "repository" $repository "tag" $tag "digest" $image.digest) -}}
{{- end }}

{{/* Any image, with global.imageRegistry in the place of its own registry. It takes root and image. */}}
{{- define "outrigger.inRegistry" -}}
{{- $registry := (.root.Values.global | default dict).imageRegistry | default "" | trimSuffix "/" -}}
{{- if or (not $registry) (hasPrefix (printf "%s/" $registry) .image) -}}
{{- .image -}}
{{- else -}}
{{- $registry }}/{{ regexReplaceAll "^(localhost|[^/]*[.:][^/]*)/" .image "" -}}
{{- end -}}
{{- end }}

{{- define "outrigger.driverName" -}}
{{- required "outrigger.driverName is required: the name that the driver gives in GetPluginInfo" .Values.outrigger.driverName -}}
{{- end }}

{{/* For the driver's own container. It asks the livenessprobe sidecar. */}}
{{- define "outrigger.driverProbes" -}}
{{- with .Values.outrigger.livenessProbe }}
{{- if .enabled }}
{{- include "outrigger.probes" (dict "port" .port "liveness" "/healthz") }}
{{- end }}
{{- end }}
{{- end }}

{{/* A PodMonitor's endpoints. Those that a pod lacks match nothing. */}}
{{- define "outrigger.metricsEndpoints" -}}
- port: provisioner
- port: attacher
- port: resizer
- port: snapshotter
- port: snapshots
- port: registrar
- port: liveness
{{- end }}

{{/* The rest of this file is internal. */}}

{{- define "outrigger.tag" -}}
{{- .Values.outrigger.image.tag | default .Subcharts.outrigger.Chart.AppVersion -}}
{{- end }}

{{- define "outrigger.reference" -}}
{{- include "outrigger.inRegistry" (dict "root" .root "image" .repository) }}{{ if .digest }}@{{ .digest }}{{ else }}:{{ .tag }}{{ end -}}
{{- end }}

{{/* The liveness probe fails until the driver is ready, which may take long. */}}
{{- define "outrigger.probes" -}}
startupProbe:
  httpGet: {path: {{ .liveness }}, port: {{ .port }}}
  periodSeconds: 2
  timeoutSeconds: 5
  failureThreshold: 300
livenessProbe:
  httpGet: {path: {{ .liveness }}, port: {{ .port }}}
  timeoutSeconds: 5
  failureThreshold: 5
{{- with .readiness }}
readinessProbe:
  httpGet: {path: {{ . }}, port: {{ $.port }}}
  periodSeconds: 5
  timeoutSeconds: 5
{{- end }}
{{- end }}

{{/*
One container. It takes root, program, portName, settings and args; liveness and readiness, which are paths; and
env, mounts, onNode, windows and withoutDriver.
*/}}
{{- define "outrigger.sidecar" -}}
{{- $values := .root.Values.outrigger -}}
{{- $args := list (printf "--http-endpoint=:%d" (int .settings.port)) (printf "--v=%d" (int $values.logLevel)) -}}
- name: {{ .program }}
  imagePullPolicy: {{ $values.image.pullPolicy }}
  {{- if .windows }}
  image: {{ include "outrigger.windowsImage" .root | quote }}
  command: [{{ .program }}.exe]
  resources: {{- toYaml $values.windows.resources | nindent 4 }}
  {{- $args = append $args (printf "--csi-address=unix://%s" (include "outrigger.windowsSocket" .root)) }}
  {{- else }}
  image: {{ include "outrigger.image" .root | quote }}
  command: [/{{ .program }}]
  resources: {{- toYaml .settings.resources | nindent 4 }}
  {{- $security := $values.securityContext | default dict }}
  {{- if .onNode }}{{ $security = omit $security "runAsUser" "runAsGroup" "runAsNonRoot" }}{{ end }}
  securityContext: {{- toYaml $security | nindent 4 }}
  {{- if not .withoutDriver }}
  volumeMounts: {{- prepend (.mounts | default list) (dict "name" "socket-dir" "mountPath" "/csi") | toYaml | nindent 4 }}
  {{- $args = append $args "--csi-address=/csi/csi.sock" }}
  {{- end }}
  {{- end }}
  args: {{- concat $args .args .settings.args | toYaml | nindent 4 }}
  {{- if not .withoutDriver }}
  env:
    - {name: OUTRIGGER_DRIVER_NAME, value: {{ $values.driverName | quote }}}
    {{- range $name, $field := .env }}
    - {name: {{ $name }}, valueFrom: {fieldRef: {fieldPath: {{ $field }}}}}
    {{- end }}
  {{- end }}
  ports:
    - {name: {{ .portName }}, containerPort: {{ .settings.port }}}
  terminationMessagePolicy: FallbackToLogsOnError
  {{- if .liveness }}
  {{- include "outrigger.probes" (dict "port" .settings.port "liveness" .liveness "readiness" .readiness) | nindent 2 }}
  {{- end }}
{{- end }}

{{- define "outrigger.livenessSidecar" -}}
{{- $settings := deepCopy .root.Values.outrigger.livenessProbe -}}
{{- with .port }}{{ $_ := set $settings "port" . }}{{ end -}}
{{- if $settings.enabled }}
{{ include "outrigger.sidecar" (dict "root" .root "onNode" .onNode "windows" .windows "program" "livenessprobe" "portName" "liveness" "settings" $settings "args" list) }}
{{- end }}
{{- end }}

{{/*
Fails if two of `names` have the same port. The name controllerProbe stands for the liveness probe of the controller's
pod. It takes root and names; and `shared`, which says what they share if that is not a pod.
*/}}
{{- define "outrigger.checkPorts" -}}
{{- $owners := dict -}}
{{- range $name := .names -}}
{{- $isControllerProbe := eq $name "controllerProbe" -}}
{{- $key := $isControllerProbe | ternary "livenessProbe" $name -}}
{{- $settings := get $.root.Values.outrigger $key -}}
{{- if dig "enabled" true $settings -}}
{{- $field := and $isControllerProbe (not (empty $settings.controllerPort)) | ternary "controllerPort" "port" -}}
{{- $port := get $settings $field | toString -}}
{{- $name = printf "outrigger.%s.%s" $key $field -}}
{{- if hasKey $owners $port -}}
{{- fail (printf "%s and %s are both %s, but they share %s" (get $owners $port) $name $port ($.shared | default "a pod")) -}}
{{- end -}}
{{- $_ := set $owners $port $name -}}
{{- end -}}
{{- end -}}
{{- end }}
