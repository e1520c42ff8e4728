{{/* The sidecars of a Linux node's pod. The driver listens on /csi/csi.sock, in the volume socket-dir. */}}
{{- define "outrigger.nodeContainers" -}}
{{- $socket := printf "%s/csi.sock" (include "outrigger.pluginDir" .) -}}
{{- $place := dict "root" . "onNode" true -}}
{{- include "outrigger.checkPorts" (dict "root" . "names" (concat (include "outrigger.controllerNames" $place | fromJsonArray) (list "registrar" "livenessProbe"))) -}}
{{- include "outrigger.nodeSidecars" (dict "root" . "onNode" true
  "args" (list (printf "--kubelet-registration-path=%s" $socket))
  "mounts" (list (dict "name" "registration-dir" "mountPath" "/registration"))) }}
{{- include "outrigger.controllers" $place }}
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
