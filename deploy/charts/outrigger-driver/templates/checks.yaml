{{- /* Mistakes that involve two values, which the schema cannot put into words. */ -}}
{{- $values := .Values -}}
{{- $sidecars := $values.outrigger -}}
{{- $provisions := and $values.controller.enabled $sidecars.provisioner.enabled -}}
{{- if and $values.windows.enabled (not $values.windows.container.image) -}}
{{- fail "windows.container.image is required with windows.enabled: the driver's image for Windows" -}}
{{- end -}}
{{- if and $values.controller.enabled (not (or $sidecars.provisioner.enabled $sidecars.attacher.enabled $sidecars.resizer.enabled)) -}}
{{- fail "the provisioner, the attacher and the resizer are all off: set controller.enabled=false instead" -}}
{{- end -}}
{{- if and $sidecars.features.capacity (not $provisions) -}}
{{- fail "outrigger.features.capacity needs the provisioner: without it the scheduler would find room nowhere" -}}
{{- end -}}
{{- if and $values.journalPolicy.enabled (not $provisions) -}}
{{- fail "journalPolicy.enabled needs the provisioner, whose journal it guards" -}}
{{- end -}}
{{- if and $values.monitoring.alerts (not $values.monitoring.podMonitor) -}}
{{- fail "monitoring.alerts needs monitoring.podMonitor, whose series it reads" -}}
{{- end -}}
{{- if and $values.controller.enabled $values.node.enabled $values.controller.pod.hostNetwork $values.node.pod.hostNetwork $sidecars.livenessProbe.enabled -}}
{{- fail "with hostNetwork in both controller.pod and node.pod, the two liveness probes would share a port: set outrigger.livenessProbe.enabled=false" -}}
{{- end -}}
{{- $names := list -}}
{{- $defaults := list -}}
{{- range $class := $values.storageClasses -}}
{{- if has .name $names }}{{ fail (printf "storageClasses has %q twice" .name) }}{{ end -}}
{{- $names = append $names .name -}}
{{- if .default }}{{ $defaults = append $defaults .name }}{{ end -}}
{{- if and .allowVolumeExpansion (not (and $values.controller.enabled $sidecars.resizer.enabled)) -}}
{{- fail (printf "the storage class %q allows expansion, which needs outrigger.resizer.enabled" .name) -}}
{{- end -}}
{{- range $key, $_ := .parameters -}}
{{- if and (regexMatch "^csi\\.storage\\.k8s\\.io/((provisioner|controller-[a-z]+)-)?secret-name$|^csi(Provisioner|ControllerPublish)SecretName$" $key) (not $sidecars.features.secrets) (not $values.controller.clusterRules) -}}
{{- fail (printf "the storage class %q names a Secret in %s: set outrigger.features.secrets=true, or grant that Secret in controller.clusterRules" $class.name $key) -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- if gt (len $defaults) 1 }}{{ fail (printf "only one of storageClasses may be the default, not %s" (join " and " $defaults)) }}{{ end -}}
