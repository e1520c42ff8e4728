{{- $sidecars := .Values.outrigger }}
{{- $rules := (($sidecars.snapshotter).nodeDeployment | default false | ternary .Values.node .Values.controller).clusterRules }}
{{- $names := list }}
{{- $default := "" }}
{{- range $class := .Values.volumeSnapshotClasses }}
{{- if not (include "driver.runs" (dict "root" $ "name" "snapshotter")) }}
{{- fail "volumeSnapshotClasses needs outrigger.snapshotter.enabled" }}
{{- end }}
{{- if include "driver.lacks" (dict "root" $ "kind" "snapshot.storage.k8s.io/v1/VolumeSnapshotClass") }}
{{- fail (printf "volumeSnapshotClasses needs the snapshot CRDs, which the cluster lacks: %s" (include "driver.installCrds" $)) }}
{{- end }}
{{- if has .name $names }}{{ fail (printf "volumeSnapshotClasses has %q twice" .name) }}{{ end }}
{{- $names = append $names .name }}
{{- if and .default $default }}{{ fail (printf "only one of volumeSnapshotClasses may be the default, not %s and %s" $default .name) }}{{ end }}
{{- if .default }}{{ $default = .name }}{{ end }}
{{- range $key, $secret := .parameters }}
{{- $isGranted := or $sidecars.features.secrets $.Values.secretsGrantedElsewhere (include "driver.grantsSecret" (dict "rules" $rules "name" $secret)) }}
{{- if and (regexMatch "^csi\\.storage\\.k8s\\.io/snapshotter(-list)?-secret-name$" $key) (not $isGranted) }}
{{- fail (printf "the snapshot class %q names a Secret in %s: set outrigger.features.secrets=true, grant get on that Secret in clusterRules, or set secretsGrantedElsewhere=true" $class.name $key) }}
{{- end }}
{{- end }}
---
apiVersion: snapshot.storage.k8s.io/v1
kind: VolumeSnapshotClass
metadata:
  name: {{ .name | quote }}
  labels: {{- merge (include "driver.labels" $ | fromYaml) (.labels | default dict) | toYaml | nindent 4 }}
  {{- with .annotations | default dict | merge (.default | default false | ternary (dict "snapshot.storage.kubernetes.io/is-default-class" "true") dict) }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
driver: {{ $sidecars.driverName | quote }}
deletionPolicy: {{ .deletionPolicy }}
{{- with .parameters }}
parameters: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
