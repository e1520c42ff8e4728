# Installs a driver in every workload cluster of this namespace, with no add-on provider. Fill its ConfigMap with:
#
#   helm template disk-driver outrigger-driver-0.1.0.tgz -n kube-system -f values.yaml --no-hooks >manifests.yaml
#   kubectl create configmap disk-driver --from-file=manifests.yaml
apiVersion: addons.cluster.x-k8s.io/v1beta2
kind: ClusterResourceSet
metadata:
  name: disk-driver
spec:
  # A cluster has the driver unless it opts out, so the driver is there before migration is turned on.
  clusterSelector:
    matchExpressions:
      - {key: skip.outrigger/disk-driver, operator: DoesNotExist}
  # A change to the ConfigMap then reaches the clusters that have the driver already.
  strategy: Reconcile
  resources:
    - {kind: ConfigMap, name: disk-driver}
