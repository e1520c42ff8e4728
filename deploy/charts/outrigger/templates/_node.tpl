{{/* The sidecars of a Linux node's pod. The driver listens on /csi/csi.sock, in the volume socket-dir. */}}
{{- define "outrigger.nodeContainers" -}}
{{- $socket := printf "%s/csi.sock" (include "outrigger.pluginDir" .) -}}
{{- $place := dict "root" . "onNode" true -}}
{{- include "outrigger.checkPorts" (dict "root" . "names" (include "outrigger.nodeNames" . | fromJsonArray)) -}}
{{- include "outrigger.nodeSidecars" (dict "root" . "onNode" true
  "args" (list (printf "--kubelet-registration-path=%s" $socket))
  "mounts" (list (dict "name" "registration-dir" "mountPath" "/registration"))) }}
{{- include "outrigger.controllers" $place }}
{{- end }}

{{/* All the sidecars, for one pod whose driver serves both the controller's and the node's calls. It needs nodeVolumes. */}}
{{- define "outrigger.singlePodContainers" -}}
{{- $central := dict "root" . "onNode" false "asRoot" true -}}
{{- $names := concat (include "outrigger.controllerNames" $central | fromJsonArray) (include "outrigger.nodeNames" . | fromJsonArray) -}}
{{- include "outrigger.checkPorts" (dict "root" . "names" $names) -}}
{{- include "outrigger.nodeContainers" . }}
{{- include "outrigger.controllers" $central }}
{{- end }}

{{- define "outrigger.nodeVolumes" -}}
- name: socket-dir
  hostPath: {path: {{ include "outrigger.pluginDir" . | quote }}, type: DirectoryOrCreate}
- name: registration-dir
  hostPath: {path: {{ printf "%s/plugins_registry" .Values.outrigger.kubeletDir | clean | quote }}, type: Directory}
{{- end }}

{{/* The sidecars of a HostProcess pod, which sees the host's paths. The driver listens on outrigger.windowsSocket. */}}
{{- define "outrigger.windowsContainers" -}}
{{- range include "outrigger.controllerNames" (dict "root" . "onNode" true) | fromJsonArray -}}
{{- fail (printf "outrigger.%s.nodeDeployment cannot serve Windows nodes: the %s is built for Linux only" . .) -}}
{{- end -}}
{{- include "outrigger.checkPorts" (dict "root" . "names" (list "registrar" "livenessProbe")) -}}
{{- include "outrigger.nodeSidecars" (dict "root" . "windows" true "args" (list
  (printf "--kubelet-registration-path=%s" (include "outrigger.windowsSocket" .))
  (printf "--plugin-registration-path=%s\\plugins_registry" (trimSuffix "\\" .Values.outrigger.windows.kubeletDir)))) }}
{{- end }}

{{/* A container of the pod must mount this, or the kubelet does not make the socket's folder. */}}
{{- define "outrigger.windowsVolumes" -}}
- name: socket-dir
  hostPath: {path: {{ include "outrigger.windowsSocket" . | trimSuffix "\\csi.sock" | quote }}, type: DirectoryOrCreate}
{{- end }}

{{- define "outrigger.windowsSocket" -}}
{{- printf "%s\\plugins\\%s\\csi.sock" (trimSuffix "\\" .Values.outrigger.windows.kubeletDir) (include "outrigger.driverName" .) -}}
{{- end }}

{{/* The rest of this file is internal. */}}

{{/* The sidecars of a Linux node's pod, as JSON. */}}
{{- define "outrigger.nodeNames" -}}
{{- concat (include "outrigger.controllerNames" (dict "root" . "onNode" true) | fromJsonArray) (list "registrar" "livenessProbe") | toJson -}}
{{- end }}

{{- define "outrigger.pluginDir" -}}
{{- printf "%s/plugins/%s" .Values.outrigger.kubeletDir (include "outrigger.driverName" .) | clean -}}
{{- end }}

{{- define "outrigger.nodeSidecars" -}}
{{ include "outrigger.sidecar" (dict
  "root" .root "onNode" .onNode "windows" .windows "args" .args "mounts" .mounts
  "program" "csi-node-driver-registrar" "portName" "registrar" "settings" .root.Values.outrigger.registrar
  "liveness" "/healthz" "readiness" "/readyz") }}
{{- include "outrigger.livenessSidecar" . }}
{{- end }}
