{{/* The sidecars of the controller's pod. The driver listens on /csi/csi.sock, in the volume socket-dir. */}}
{{- define "outrigger.controllerContainers" -}}
{{- $place := dict "root" . "onNode" false -}}
{{- include "outrigger.checkPorts" (dict "root" . "names" (append (include "outrigger.controllerNames" $place | fromJsonArray) "controllerProbe")) -}}
{{- include "outrigger.controllers" $place }}
{{- include "outrigger.livenessSidecar" (dict "root" . "port" (include "outrigger.controllerProbePort" .)) }}
{{- end }}

{{/* For the driver's container in the controller's pod. It differs from driverProbes only with a controllerPort. */}}
{{- define "outrigger.controllerDriverProbes" -}}
{{- if .Values.outrigger.livenessProbe.enabled }}
{{- include "outrigger.probes" (dict "port" (include "outrigger.controllerProbePort" .) "liveness" "/healthz") }}
{{- end }}
{{- end }}

{{- define "outrigger.controllerVolumes" -}}
- name: socket-dir
  emptyDir: {}
{{- end }}

{{/* The rest of this file is internal. */}}

{{- define "outrigger.controllerProbePort" -}}
{{- with .Values.outrigger.livenessProbe }}{{ .controllerPort | default .port }}{{ end -}}
{{- end }}

{{/* Which controllers run in the controller's pod or, with onNode, in a node's. It takes root and onNode, and gives JSON. */}}
{{- define "outrigger.controllerNames" -}}
{{- $names := list -}}
{{- range $name := list "provisioner" "attacher" "resizer" "snapshotter" -}}
{{- $settings := get $.root.Values.outrigger $name | default dict -}}
{{- if and $settings.enabled (eq ($settings.nodeDeployment | default false) $.onNode) -}}
{{- $names = append $names $name -}}
{{- end -}}
{{- end -}}
{{- toJson $names -}}
{{- end }}

{{/* Their containers. It takes root and onNode; and asRoot, for a socket in the kubelet's folder. */}}
{{- define "outrigger.controllers" -}}
{{- $values := .root.Values.outrigger -}}
{{- $features := $values.features -}}
{{- range $name := include "outrigger.controllerNames" . | fromJsonArray }}
{{- if and $.onNode (not $features.topology) }}
{{- fail (printf "outrigger.%s.nodeDeployment needs outrigger.features.topology: a node knows its PVs by their node affinity" $name) }}
{{- end }}
{{- $args := list ($.onNode | ternary "--node-deployment" "--leader-election") }}
{{- $env := $.onNode | ternary (dict "NODE_NAME" "spec.nodeName") dict }}
{{- if eq $name "provisioner" }}
{{- $args = concat $args (include "outrigger.provisionerArgs" $ | fromYamlArray) }}
{{- if $features.capacity }}{{ $env = merge $env (dict "NAMESPACE" "metadata.namespace" "POD_NAME" "metadata.name") }}{{ end }}
{{- else if eq $name "resizer" }}
{{- $args = append $args (printf "--feature-gates=VolumeAttributesClass=%t" $features.attributesClasses) }}
{{- $args = append $args (printf "--handle-volume-inuse-error=%t" $features.offlineExpansion) }}
{{- else if eq $name "snapshotter" }}
{{- if and $.onNode $features.groupSnapshots }}
{{- fail "outrigger.features.groupSnapshots cannot go with outrigger.snapshotter.nodeDeployment: no node is chosen for a group" }}
{{- end }}
{{- $args = append $args (printf "--feature-gates=CSIVolumeGroupSnapshot=%t" $features.groupSnapshots) }}
{{- end }}
{{ include "outrigger.sidecar" (dict
  "root" $.root "onNode" (or $.onNode $.asRoot) "program" (printf "csi-%s" $name) "portName" $name "settings" (get $values $name)
  "env" $env "args" $args "liveness" ($.onNode | ternary "/healthz" "/healthz/leader-election") "readiness" "/readyz") }}
{{- end }}
{{- end }}

{{/* Not empty if the provisioner fills volumes from VolumeSnapshots. */}}
{{- define "outrigger.restores" -}}
{{- $values := .Values.outrigger -}}
{{- if or $values.features.snapshots ($values.snapshotter).enabled }}true{{ end -}}
{{- end }}

{{- define "outrigger.provisionerArgs" -}}
{{- $features := .root.Values.outrigger.features -}}
{{- $settings := .root.Values.outrigger.provisioner -}}
{{- /* The provisioner keeps its attributes gate on, so that a claim with a class fails rather than go without. */ -}}
- --feature-gates=Topology={{ $features.topology }},CrossNamespaceVolumeDataSource={{ $features.crossNamespaceSources }}
{{- if not (include "outrigger.restores" .root) }}
- --snapshot-orphan-sweep-interval=0
{{- end }}
{{- if $features.capacity }}
- --enable-capacity
{{- /* A node's CSIStorageCapacity objects belong to its pod, so that they go when the node does. */}}
- --capacity-ownerref-level={{ .onNode | ternary 0 2 }}
{{- end }}
{{- if .onNode }}
- --strict-topology
{{- end }}
{{- with $settings.claimLabels }}
- --claim-labels={{ join "," . }}
{{- end }}
{{- with $settings.claimAnnotations }}
- --claim-annotations={{ join "," . }}
{{- end }}
{{- with $settings.deleteOrphansAfter }}
- --delete-orphans-after={{ . }}
{{- end }}
{{- with $settings.auditVolumesInterval }}
- --audit-volumes-interval={{ . }}
{{- end }}
{{- end }}
