{{/* What the controller's account needs in the whole cluster. The node sidecars need nothing. */}}
{{- define "outrigger.clusterRules" -}}
{{- $values := .Values.outrigger -}}
{{- $features := $values.features -}}
{{- if $values.provisioner.enabled }}
- {apiGroups: [""], resources: [persistentvolumes], verbs: [get, list, watch, create, patch, delete]}
- {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get, list, watch, update]}
- {apiGroups: [storage.k8s.io], resources: [storageclasses], verbs: [list, watch]}
{{- if or $features.topology $features.capacity }}
- {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
- {apiGroups: [storage.k8s.io], resources: [csinodes], verbs: [list, watch]}
{{- end }}
{{- if $features.snapshots }}
- {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshots], verbs: [get, list, update]}
- {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshotcontents], verbs: [get]}
{{- end }}
{{- if $features.crossNamespaceSources }}
- {apiGroups: [gateway.networking.k8s.io], resources: [referencegrants], verbs: [list]}
{{- end }}
{{- if $features.attributesClasses }}
- {apiGroups: [storage.k8s.io], resources: [volumeattributesclasses], verbs: [get]}
{{- end }}
{{- end }}
{{- if $values.attacher.enabled }}
- {apiGroups: [""], resources: [persistentvolumes], verbs: [get, list, watch, patch]}
- {apiGroups: [storage.k8s.io], resources: [volumeattachments], verbs: [list, watch, patch]}
- {apiGroups: [storage.k8s.io], resources: [volumeattachments/status], verbs: [patch]}
- {apiGroups: [storage.k8s.io], resources: [csinodes], verbs: [list, watch]}
{{- end }}
{{- if $values.resizer.enabled }}
- {apiGroups: [""], resources: [persistentvolumes], verbs: [get, list, watch, patch]}
- {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get, list, watch]}
- {apiGroups: [""], resources: [persistentvolumeclaims/status], verbs: [patch]}
{{- if $features.offlineExpansion }}
- {apiGroups: [""], resources: [pods], verbs: [list, watch]}
{{- end }}
{{- if $features.attributesClasses }}
- {apiGroups: [storage.k8s.io], resources: [volumeattributesclasses], verbs: [list, watch]}
{{- end }}
{{- end }}
{{- if or $values.provisioner.enabled $values.resizer.enabled }}
- {apiGroups: [""], resources: [events], verbs: [create, patch]}
{{- end }}
{{- if $features.secrets }}
- {apiGroups: [""], resources: [secrets], verbs: [get]}
{{- end }}
{{- end }}

{{/* What it needs in its own namespace. */}}
{{- define "outrigger.namespaceRules" -}}
{{- $values := .Values.outrigger -}}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, watch, create, update{{ if $values.provisioner.enabled }}, delete{{ end }}]}
{{- if and $values.provisioner.enabled $values.features.capacity }}
- {apiGroups: [storage.k8s.io], resources: [csistoragecapacities], verbs: [get, list, watch, create, update, delete]}
- {apiGroups: [""], resources: [pods], verbs: [get]}
- {apiGroups: [apps], resources: [replicasets], verbs: [get]}
{{- end }}
{{- end }}

{{/* Both roles and their bindings. It takes root, name and serviceAccount; and labels and extraClusterRules. */}}
{{- define "outrigger.rbac" -}}
{{- $namespace := .root.Release.Namespace -}}
{{- range $kind := list "ClusterRole" "Role" }}
{{- $isWide := eq $kind "ClusterRole" }}
{{- $metadata := $isWide | ternary (dict "name" (printf "%s-%s" $namespace $.name)) (dict "name" $.name "namespace" $namespace) }}
{{- $_ := set $metadata "labels" ($.labels | default dict) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {{- toYaml $metadata | nindent 2 }}
rules:
  {{- include ($isWide | ternary "outrigger.clusterRules" "outrigger.namespaceRules") $.root | trim | nindent 2 }}
  {{- if and $isWide $.extraClusterRules }}
  {{- toYaml $.extraClusterRules | nindent 2 }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{- toYaml $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $metadata.name | quote }}}
subjects:
  - {kind: ServiceAccount, name: {{ $.serviceAccount | quote }}, namespace: {{ $namespace | quote }}}
{{- end }}
{{- end }}
