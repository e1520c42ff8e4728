# Installs a driver in every workload cluster of this namespace, with Cluster API's Helm add-on provider.
# Replace the example names, and point repoURL at where you keep the chart.
apiVersion: addons.cluster.x-k8s.io/v1alpha1
kind: HelmChartProxy
metadata:
  name: disk-driver
spec:
  # A cluster has the driver unless it opts out, so the driver is there before migration is turned on.
  clusterSelector:
    matchExpressions:
      - {key: skip.outrigger/disk-driver, operator: DoesNotExist}
  repoURL: oci://example.com/charts
  chartName: outrigger-driver
  version: 0.1.0
  releaseName: disk-driver
  namespace: kube-system
  valuesTemplate: |
    outrigger:
      driverName: disk.example.com
      image:
        repository: example.com/outrigger
    driver:
      image: example.com/disk-driver:1.0
    controller:
      container:
        args:
          - --endpoint=$(CSI_ENDPOINT)
          - --cluster={{ .Cluster.metadata.name }}
    node:
      container:
        args:
          - --endpoint=$(CSI_ENDPOINT)
    storageClasses:
      - name: disk
