{{/* The sidecars of the controller's pod. The driver listens on /csi/csi.sock, in the volume socket-dir. */}}
{{- define "outrigger.controllerContainers" -}}
{{- $values := .Values.outrigger -}}
{{- $features := $values.features -}}
{{- include "outrigger.checkPorts" (dict "root" . "names" (list "provisioner" "attacher" "resizer" "livenessProbe")) -}}
{{- /* The provisioner keeps its attributes gate on, so that a claim with a class fails rather than go without. */ -}}
{{- $gates := printf "--feature-gates=Topology=%t,CrossNamespaceVolumeDataSource=%t" $features.topology $features.crossNamespaceSources -}}
{{- $args := dict
  "provisioner" (concat
    (list $gates)
    ($features.snapshots | ternary list (list "--snapshot-orphan-sweep-interval=0"))
    ($features.capacity | ternary (list "--enable-capacity" "--capacity-ownerref-level=2") list))
  "attacher" list
  "resizer" (list (printf "--feature-gates=VolumeAttributesClass=%t" $features.attributesClasses) (printf "--handle-volume-inuse-error=%t" $features.offlineExpansion))
-}}
{{- range $name := list "provisioner" "attacher" "resizer" }}
{{- $settings := get $values $name }}
{{- if $settings.enabled }}
{{- $env := and (eq $name "provisioner") $features.capacity | ternary (dict "NAMESPACE" "metadata.namespace" "POD_NAME" "metadata.name") dict }}
{{ include "outrigger.sidecar" (dict
  "root" $ "program" (printf "csi-%s" $name) "portName" $name "settings" $settings "env" $env
  "args" (prepend (get $args $name) "--leader-election") "liveness" "/healthz/leader-election" "readiness" "/readyz") }}
{{- end }}
{{- end }}
{{- include "outrigger.livenessSidecar" (dict "root" .) }}
{{- end }}

{{- define "outrigger.controllerVolumes" -}}
- name: socket-dir
  emptyDir: {}
{{- end }}
