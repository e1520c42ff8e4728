{{/* Lets only the provisioner's account write its journal. It takes root, name and serviceAccount; and labels. */}}
{{- define "outrigger.journalPolicy" -}}
{{- $namespace := .root.Release.Namespace -}}
{{- $name := printf "%s-%s" $namespace .name -}}
{{- $account := printf "system:serviceaccount:%s:%s" $namespace .serviceAccount -}}
{{- $driver := include "outrigger.driverName" .root -}}
{{- $perNode := .root.Values.outrigger.provisioner.nodeDeployment -}}
{{- $id := printf "%s/" $driver | sha256sum | trunc 32 -}}
{{- $prefix := printf "%s-journal-" $driver | replace "." "-" | lower -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name | quote }}
  labels: {{- .labels | default dict | toYaml | nindent 4 }}
spec:
  matchConstraints:
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: {{ $namespace | quote }}}
    resourceRules:
      - {apiGroups: [coordination.k8s.io], apiVersions: [v1], resources: [leases], operations: [CREATE, UPDATE, DELETE]}
  matchConditions:
    # By its name too: the provisioner reads a Lease that has taken the name which it wants.
    - name: is-journal
      expression: >-
        [object, oldObject].exists(lease, lease != null && (
          {{- if $perNode }}
          lease.metadata.?labels[?'journal.outrigger/id'].hasValue() ||
          lease.metadata.?name.orValue('').startsWith('{{ $prefix }}')))
          {{- else }}
          lease.metadata.?labels[?'journal.outrigger/id'].orValue('') == '{{ $id }}' ||
          lease.metadata.?name.orValue('').matches('-{{ trunc 8 $id }}-[0-9]+$')))
          {{- end }}
  validations:
    # A namespace that is being deleted must not hang on the journal.
    - expression: >-
        request.userInfo.username == '{{ $account }}' ||
        {{- if $perNode }}
        {{- /* Each node's ID is a hash, so a Lease of another name may be another driver's. Its provisioner may create PVs. */}}
        ![object, oldObject].exists(lease, lease != null && lease.metadata.name.startsWith('{{ $prefix }}')) &&
        authorizer.group('').resource('persistentvolumes').check('create').allowed() ||
        {{- end }}
        request.operation == 'DELETE' && has(namespaceObject.metadata.deletionTimestamp)
      message: {{ printf "only %s may write this journal" $account | quote }}
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name | quote }}
  labels: {{- .labels | default dict | toYaml | nindent 4 }}
spec:
  policyName: {{ $name | quote }}
  validationActions: [Deny]
{{- end }}
