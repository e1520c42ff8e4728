{{- if .Values.preflight.enabled }}
{{- $hook := dict "helm.sh/hook" "pre-upgrade" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
{{- $early := dict "helm.sh/hook-weight" "-1" | merge (deepCopy $hook) }}
{{- $rules := list
  (dict "verbs" (list "list") "apiGroups" (list "") "resources" (list "nodes" "persistentvolumes" "pods"))
  (dict "verbs" (list "list") "apiGroups" (list "coordination.k8s.io") "resources" (list "leases"))
  (dict "verbs" (list "list") "apiGroups" (list "storage.k8s.io") "resources" (list "csidrivers" "csinodes" "storageclasses" "volumeattachments")) }}
{{ include "driver.account" (dict "root" . "component" "preflight" "annotations" $early "roleAnnotations" $early "rules" $rules) }}
---
apiVersion: batch/v1
kind: Job
metadata: {{- include "driver.metadata" (dict "root" . "component" "preflight" "annotations" $hook) | nindent 2 }}
spec:
  backoffLimit: 0
  # A failed check stays for a day, with its report in its log.
  ttlSecondsAfterFinished: 86400
  template:
    metadata:
      labels: {{- .Values.commonLabels | default dict | toYaml | nindent 8 }}
    spec:
      serviceAccountName: {{ include "driver.name" . }}-preflight
      restartPolicy: Never
      nodeSelector: {kubernetes.io/os: linux}
      tolerations: {{- .Values.controller.pod.tolerations | default (include "driver.controllerDefaults" . | fromYaml).pod.tolerations | toYaml | nindent 8 }}
      imagePullSecrets: {{- toYaml .Values.imagePullSecrets | nindent 8 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65534
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: csi-preflight
          image: {{ include "outrigger.image" . | quote }}
          imagePullPolicy: {{ .Values.outrigger.image.pullPolicy }}
          command: [/csi-preflight]
          args: [{{ printf "--driver=%s" (include "outrigger.driverName" .) | quote }}]
          resources: {{- toYaml .Values.outrigger.provisioner.resources | nindent 12 }}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
{{- end }}
