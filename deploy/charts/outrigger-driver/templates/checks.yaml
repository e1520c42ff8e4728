{{- /* Mistakes that involve two values, which the schema cannot put into words. */ -}}
{{- $values := .Values -}}
{{- $sidecars := $values.outrigger -}}
{{- $provisions := include "driver.runs" (dict "root" . "name" "provisioner") -}}
{{- $resizes := include "driver.runs" (dict "root" . "name" "resizer") -}}
{{- $inController := include "outrigger.controllerNames" (dict "root" . "onNode" false) | fromJsonArray -}}
{{- $onNodes := include "outrigger.controllerNames" (dict "root" . "onNode" true) | fromJsonArray -}}
{{- if and $values.windows.enabled (not $values.windows.container.image) -}}
{{- fail "windows.container.image is required with windows.enabled: the driver's image for Windows" -}}
{{- end -}}
{{- if and $values.controller.enabled (not $inController) -}}
{{- fail "the provisioner, the attacher, the resizer and the snapshotter are all off or on the nodes: set controller.enabled=false instead" -}}
{{- end -}}
{{- range $onNodes -}}
{{- if not $values.node.enabled }}{{ fail (printf "outrigger.%s.nodeDeployment needs node.enabled" .) }}{{ end -}}
{{- if not (has (dig "rollingUpdate" "maxSurge" 0 $values.node.updateStrategy | toString) (list "0" "0%")) -}}
{{- fail (printf "outrigger.%s.nodeDeployment allows no maxSurge in node.updateStrategy: two pods on a node would both work on its volumes" .) -}}
{{- end -}}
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
{{- $names := list -}}
{{- $defaults := list -}}
{{- range $class := $values.storageClasses -}}
{{- if has .name $names }}{{ fail (printf "storageClasses has %q twice" .name) }}{{ end -}}
{{- $names = append $names .name -}}
{{- if .default }}{{ $defaults = append $defaults .name }}{{ end -}}
{{- if and .allowVolumeExpansion (not $resizes) -}}
{{- fail (printf "the storage class %q allows expansion, which needs outrigger.resizer.enabled" .name) -}}
{{- end -}}
{{- range $key, $secret := .parameters -}}
{{- if and (regexMatch "^csi\\.storage\\.k8s\\.io/((provisioner|controller-[a-z]+)-)?secret-name$|^csi(Provisioner|ControllerPublish)SecretName$" $key) (not $sidecars.features.secrets) (not $values.secretsGrantedElsewhere) -}}
{{- $reader := regexMatch "(?i)publish" $key | ternary "attacher" (regexMatch "expand|modify" $key | ternary "resizer" "provisioner") -}}
{{- $workload := has $reader $onNodes | ternary "node" "controller" -}}
{{- $isRead := include "driver.runs" (dict "root" $ "name" $reader) -}}
{{- if and $isRead (not (include "driver.grantsSecret" (dict "rules" (get $values $workload).clusterRules "name" $secret))) -}}
{{- fail (printf "the storage class %q names a Secret in %s: set outrigger.features.secrets=true, grant get on that Secret in %s.clusterRules, or set secretsGrantedElsewhere=true" $class.name $key $workload) -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- if gt (len $defaults) 1 }}{{ fail (printf "only one of storageClasses may be the default, not %s" (join " and " $defaults)) }}{{ end -}}
