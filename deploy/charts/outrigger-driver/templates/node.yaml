{{- define "driver.nodeDefaults" -}}
{{- $kubelet := clean .Values.outrigger.kubeletDir -}}
container:
  securityContext: {privileged: true}
  volumeMounts:
    - {name: socket-dir, mountPath: /csi}
    - {name: kubelet-dir, mountPath: {{ quote $kubelet }}, mountPropagation: Bidirectional}
pod:
  serviceAccountName: {{ include "driver.name" . }}-node
  priorityClassName: system-node-critical
  nodeSelector: {kubernetes.io/os: linux}
  tolerations:
    - operator: Exists
  containers: {{- include "outrigger.nodeContainers" . | nindent 4 }}
  volumes:
    {{- include "outrigger.nodeVolumes" . | nindent 4 }}
    - name: kubelet-dir
      hostPath: {path: {{ quote $kubelet }}, type: Directory}
{{- end }}

{{- define "driver.windowsDefaults" -}}
container:
  volumeMounts:
    - {name: socket-dir, mountPath: 'C:\csi'}
pod:
  serviceAccountName: {{ include "driver.name" . }}-node
  priorityClassName: system-node-critical
  nodeSelector: {kubernetes.io/os: windows}
  tolerations:
    - operator: Exists
  hostNetwork: true
  securityContext:
    windowsOptions: {hostProcess: true, runAsUserName: NT AUTHORITY\SYSTEM}
  containers: {{- include "outrigger.windowsContainers" . | nindent 4 }}
  volumes: {{- include "outrigger.windowsVolumes" . | nindent 4 }}
{{- end }}

{{- $endpoints := dict "node" "unix:///csi/csi.sock" "windows" (printf "unix://%s" (include "outrigger.windowsSocket" .)) }}
{{- range $component, $endpoint := $endpoints }}
{{- $settings := get $.Values $component }}
{{- if $settings.enabled }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "driver.metadata" (dict "root" $ "component" $component) | nindent 2 }}
spec:
  updateStrategy: {{- toYaml $settings.updateStrategy | nindent 4 }}
  {{- include "driver.pods" (dict "root" $ "component" $component "settings" $settings "endpoint" $endpoint "defaults" (printf "driver.%sDefaults" $component)) | nindent 2 }}
{{- end }}
{{- end }}
{{- $account := dict "root" . "component" "node" "annotations" .Values.node.serviceAccountAnnotations }}
{{- if include "outrigger.controllerNames" (dict "root" . "onNode" true) | fromJsonArray }}
{{- $name := printf "%s-node" (include "driver.name" .) }}
{{- $owner := dict "root" . "name" $name "serviceAccount" $name "labels" (include "driver.labels" . | fromYaml) "extraClusterRules" .Values.node.clusterRules }}
---
{{ include "driver.account" $account }}
{{ include "outrigger.nodeRbac" $owner }}
{{- if and .Values.journalPolicy.enabled .Values.outrigger.provisioner.nodeDeployment }}
---
{{ include "outrigger.journalPolicy" $owner }}
{{- end }}
{{- else if or .Values.node.enabled .Values.windows.enabled }}
---
{{ include "driver.account" (set $account "rules" .Values.node.clusterRules) }}
{{- end }}
