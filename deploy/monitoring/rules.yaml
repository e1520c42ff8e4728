# Every selector has job!="", which the chart narrows to one release's job. It also puts monitoring.docsURL
# before each runbook_url.
groups:
  - name: outrigger.records
    rules:
      # The window is three times the longest pause between retries, so that a failing volume always shows.
      - record: outrigger:calls:rate15m
        expr: |
          sum by (job, driver_name, method_name, migrated) (
            rate(csi_sidecar_duration_seconds_count{job!="", method_name=~".*(Volume|Snapshots?)"}[15m]))
      - record: outrigger:call_failures:ratio_rate15m
        expr: |
          (
            sum by (job, driver_name, method_name, migrated) (
              rate(csi_sidecar_duration_seconds_count{job!="", method_name=~".*(Volume|Snapshots?)", grpc_status_code!="OK"}[15m]))
            or 0 * outrigger:calls:rate15m{job!=""}
          ) / outrigger:calls:rate15m{job!=""}
      - record: outrigger:call_duration_seconds:p99_15m
        expr: |
          histogram_quantile(0.99, sum by (le, job, driver_name, method_name, migrated) (
            rate(csi_sidecar_duration_seconds_bucket{job!="", method_name=~".*(Volume|Snapshots?)"}[15m])))
      - record: outrigger:leaders:sum
        expr: |
          sum by (job, namespace, program) (
            leader_election_master_status{job!=""} * on (job, instance) group_left (program) csi_sidecar_build_info{job!=""})

  - name: outrigger.alerts
    rules:
      - alert: OutriggerCallsFailing
        expr: outrigger:call_failures:ratio_rate15m{job!=""} > 0.25
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.driver_name }} fails over a quarter of {{ $labels.method_name }} (migrated={{ $labels.migrated }})."
          command: kubectl outrigger stuck -A
          runbook_url: docs/troubleshooting.md#alerts
      - alert: OutriggerCallsSlow
        expr: outrigger:call_duration_seconds:p99_15m{job!=""} > 60
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.driver_name }} takes over a minute for {{ $labels.method_name }} (migrated={{ $labels.migrated }})."
          command: kubectl outrigger stuck -A
          runbook_url: docs/troubleshooting.md#alerts
      # A healthy upload can take hours, so snapshots have an alert of their own.
      - alert: OutriggerSnapshotSlow
        expr: csi_sidecar_oldest_waiting_seconds{job!="", operation=~"(volume-)?(group-)?snapshot"} > 3 * 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A snapshot in the queue {{ $labels.operation }} has waited for over 3 hours to be ready or deleted."
          command: kubectl outrigger stuck -A
          runbook_url: docs/troubleshooting.md#alerts
      - alert: OutriggerBacklog
        expr: csi_sidecar_oldest_waiting_seconds{job!="", operation!~"(volume-)?(group-)?snapshot"} > 900
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Work in the queue {{ $labels.operation }} has waited for over 15 minutes."
          command: kubectl outrigger stuck -A
          runbook_url: docs/troubleshooting.md#alerts
      - alert: OutriggerNoLeader
        expr: outrigger:leaders:sum{job!=""} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No replica of {{ $labels.program }} leads, so none works."
          command: kubectl outrigger stuck -A
          runbook_url: docs/troubleshooting.md#alerts
      # A sidecar that never starts serves nothing, so its job is known by what others have served.
      - alert: OutriggerSidecarDown
        expr: up{job!=""} == 0 and on (job, namespace) last_over_time(csi_sidecar_build_info{job!=""}[1d])
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The sidecar at {{ $labels.instance }} does not answer."
          command: kubectl outrigger stuck -A
          runbook_url: docs/troubleshooting.md#alerts
      - alert: OutriggerDriverAway
        expr: csi_sidecar_driver_connected{job!=""} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The sidecar at {{ $labels.instance }} cannot reach its driver."
          command: kubectl outrigger stuck -A
          runbook_url: docs/troubleshooting.md#alerts
      - alert: OutriggerNotRegistered
        expr: csi_sidecar_registered{job!=""} == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "The kubelet has not registered the driver at {{ $labels.instance }}, so that node cannot mount its volumes."
          command: kubectl outrigger stuck -A
          runbook_url: docs/troubleshooting.md#alerts
      - alert: OutriggerTopologyConflict
        expr: csi_sidecar_topology_conflict{job!=""} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The driver at {{ $labels.instance }} reports a value for {{ $labels.key }} that the kubelet would refuse at its next registration."
          command: kubectl outrigger stuck -A
          runbook_url: docs/troubleshooting.md#alerts
      - alert: OutriggerPermissionMissing
        expr: csi_sidecar_permission_missing{job!="", optional!="true"} == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The role lacks {{ $labels.verb }} on {{ $labels.resource }}."
          command: kubectl outrigger check -A
          runbook_url: docs/troubleshooting.md#alerts
      # A replica that has stopped leading keeps its last values, so the remaining alerts leave standbys out.
      - alert: OutriggerJournalOff
        expr: csi_sidecar_journal_active{job!=""} == 0 unless on (job, instance) leader_election_master_status{job!=""} == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The provisioner's journal is off, so a crash can leak volumes.
          command: kubectl outrigger check -A
          runbook_url: docs/troubleshooting.md#alerts
      - alert: OutriggerVolumesUnsettled
        expr: csi_sidecar_journal_unsettled_entries{job!=""} > 0 unless on (job, instance) leader_election_master_status{job!=""} == 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} volumes may exist that no PV records."
          command: kubectl outrigger orphans -A
          runbook_url: docs/troubleshooting.md#alerts
      - alert: OutriggerVolumeStuck
        expr: csi_sidecar_journal_stuck_volume{job!=""} == 1 unless on (job, instance) leader_election_master_status{job!=""} == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The volume {{ $labels.volume }} may exist, and the provisioner cannot reach it."
          command: kubectl outrigger orphans -A
          runbook_url: docs/troubleshooting.md#alerts
      - alert: OutriggerOrphanVolumes
        expr: csi_sidecar_orphan_volumes{job!=""} > 0 unless on (job, instance) leader_election_master_status{job!=""} == 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} volumes are kept that no claim wants. Their PVs have the label journal.outrigger/orphan=true."
          command: kubectl outrigger orphans -A
          runbook_url: docs/troubleshooting.md#alerts
