{{/* The snapshot controller, for a pod of its own. It serves every driver, and a cluster must have only one. */}}
{{- define "outrigger.snapshotControllerContainer" -}}
{{- $values := .Values.outrigger -}}
{{- $args := list "--leader-election" -}}
{{- $args = append $args (printf "--feature-gates=CSIVolumeGroupSnapshot=%t" $values.features.groupSnapshots) -}}
{{- if $values.snapshotter.nodeDeployment }}{{ $args = append $args "--enable-distributed-snapshotting" }}{{ end -}}
{{ include "outrigger.sidecar" (dict
  "root" . "withoutDriver" true "program" "snapshot-controller" "portName" "snapshots" "settings" $values.snapshotController
  "args" $args "liveness" "/healthz/leader-election" "readiness" "/readyz") }}
{{- end }}

{{/* Its roles and their bindings. It takes what outrigger.rbac takes. */}}
{{- define "outrigger.snapshotControllerRbac" -}}
{{- include "outrigger.roles" (set (omit . "rules") "rules" "outrigger.rulesOfSnapshot") }}
{{- end }}

{{/* The rest of this file is internal. */}}

{{- define "outrigger.rulesOfSnapshotClusterRole" -}}
{{- $values := .root.Values.outrigger -}}
- {apiGroups: [""], resources: [persistentvolumes], verbs: [get, list, watch]}
- {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get, list, watch, update]}
- {apiGroups: [""], resources: [events], verbs: [create, patch]}
- {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshotclasses], verbs: [get, list, watch]}
- {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshots], verbs: [get, list, watch, patch]}
- {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshots/status], verbs: [patch]}
- {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshotcontents], verbs: [get, list, watch, create, patch, delete]}
{{- if $values.features.groupSnapshots }}
- {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshots], verbs: [create, delete]}
- {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshotcontents/status], verbs: [patch]}
- {apiGroups: [groupsnapshot.storage.k8s.io], resources: [volumegroupsnapshotclasses], verbs: [get, list, watch]}
- {apiGroups: [groupsnapshot.storage.k8s.io], resources: [volumegroupsnapshots], verbs: [get, list, watch, patch]}
- {apiGroups: [groupsnapshot.storage.k8s.io], resources: [volumegroupsnapshots/status], verbs: [patch]}
- {apiGroups: [groupsnapshot.storage.k8s.io], resources: [volumegroupsnapshotcontents], verbs: [get, list, watch, create, patch, delete]}
{{- end }}
{{- if $values.snapshotter.nodeDeployment }}
- {apiGroups: [""], resources: [nodes], verbs: [get, list, watch]}
{{- end }}
{{- end }}

{{- define "outrigger.rulesOfSnapshotRole" -}}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, watch, create, update]}
{{- end }}
