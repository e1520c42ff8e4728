{{/* What the controller's account needs in the whole cluster. */}}
{{- define "outrigger.clusterRules" -}}
{{- include "outrigger.rulesOfClusterRole" (dict "root" . "onNode" false) }}
{{- end }}

{{/* What it needs in its own namespace. */}}
{{- define "outrigger.namespaceRules" -}}
{{- include "outrigger.rulesOfRole" (dict "root" . "onNode" false) }}
{{- end }}

{{/* Both roles and their bindings. It takes root, name and serviceAccount; and labels and extraClusterRules. */}}
{{- define "outrigger.rbac" -}}
{{- include "outrigger.roles" (set (omit . "onNode") "onNode" false) }}
{{- end }}

{{/* The same three for the node's account, which needs nothing unless a sidecar has nodeDeployment. */}}
{{- define "outrigger.nodeClusterRules" -}}
{{- include "outrigger.rulesOfClusterRole" (dict "root" . "onNode" true) }}
{{- end }}

{{- define "outrigger.nodeNamespaceRules" -}}
{{- include "outrigger.rulesOfRole" (dict "root" . "onNode" true) }}
{{- end }}

{{- define "outrigger.nodeRbac" -}}
{{- include "outrigger.roles" (set (omit . "onNode") "onNode" true) }}
{{- end }}

{{/* The rest of this file is internal. Each template takes root and onNode. */}}

{{- define "outrigger.rulesOfClusterRole" -}}
{{- $values := .root.Values.outrigger -}}
{{- $features := $values.features -}}
{{- $names := include "outrigger.controllerNames" . | fromJsonArray -}}
{{- if has "provisioner" $names }}
- {apiGroups: [""], resources: [persistentvolumes], verbs: [get, list, watch, create, patch, delete]}
- {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get, list, watch, update]}
- {apiGroups: [storage.k8s.io], resources: [storageclasses], verbs: [get, list, watch]}
{{- if $values.attacher.enabled }}
- {apiGroups: [storage.k8s.io], resources: [volumeattachments], verbs: [get, list, watch]}
{{- end }}
{{- if and (not .onNode) (or $features.topology $features.capacity) }}
- {apiGroups: [""], resources: [nodes], verbs: [get, list, watch]}
- {apiGroups: [storage.k8s.io], resources: [csinodes], verbs: [get, list, watch]}
{{- end }}
{{- if include "outrigger.restores" .root }}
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
{{- if has "attacher" $names }}
- {apiGroups: [""], resources: [persistentvolumes], verbs: [get, list, watch, patch]}
- {apiGroups: [storage.k8s.io], resources: [volumeattachments], verbs: [get, list, watch, patch]}
- {apiGroups: [storage.k8s.io], resources: [volumeattachments/status], verbs: [patch]}
- {apiGroups: [storage.k8s.io], resources: [csinodes], verbs: [get, list, watch]}
{{- end }}
{{- if has "resizer" $names }}
- {apiGroups: [""], resources: [persistentvolumes], verbs: [get, list, watch, patch]}
- {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get, list, watch]}
- {apiGroups: [""], resources: [persistentvolumeclaims/status], verbs: [patch]}
{{- if $features.offlineExpansion }}
- {apiGroups: [""], resources: [pods], verbs: [list, watch]}
{{- end }}
{{- if $features.attributesClasses }}
- {apiGroups: [storage.k8s.io], resources: [volumeattributesclasses], verbs: [get, list, watch]}
{{- end }}
{{- end }}
{{- if has "snapshotter" $names }}
- {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshotclasses], verbs: [get, list, watch]}
- {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshotcontents], verbs: [get, list, watch, patch]}
- {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshotcontents/status], verbs: [patch]}
{{- if $features.groupSnapshots }}
- {apiGroups: [groupsnapshot.storage.k8s.io], resources: [volumegroupsnapshotclasses], verbs: [get, list, watch]}
- {apiGroups: [groupsnapshot.storage.k8s.io], resources: [volumegroupsnapshotcontents], verbs: [get, list, watch, patch]}
- {apiGroups: [groupsnapshot.storage.k8s.io], resources: [volumegroupsnapshotcontents/status], verbs: [patch]}
{{- end }}
{{- end }}
{{- if $names }}
- {apiGroups: [""], resources: [events], verbs: [create, patch]}
{{- end }}
{{- if and $features.secrets $names }}
- {apiGroups: [""], resources: [secrets], verbs: [get]}
{{- end }}
{{- end }}

{{/* Leases are for the election, which nodes do not hold, and for the provisioner's journal. */}}
{{- define "outrigger.rulesOfRole" -}}
{{- $provisions := include "outrigger.controllerNames" . | fromJsonArray | has "provisioner" -}}
{{- if or $provisions (not .onNode) -}}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, watch, create, update{{ if $provisions }}, delete{{ end }}]}
{{- end }}
{{- if and $provisions .root.Values.outrigger.features.capacity }}
- {apiGroups: [storage.k8s.io], resources: [csistoragecapacities], verbs: [get, list, watch, create, update, delete]}
- {apiGroups: [""], resources: [pods], verbs: [get]}
{{- if not .onNode }}
- {apiGroups: [apps], resources: [replicasets], verbs: [get]}
{{- end }}
{{- end }}
{{- end }}

{{/* It also takes `rules`, with which the names of the two templates of rules begin. */}}
{{- define "outrigger.roles" -}}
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
  {{- include (printf "%s%s" ($.rules | default "outrigger.rulesOf") $kind) $ | trim | nindent 2 }}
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
