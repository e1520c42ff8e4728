# promtool test rules rules-test.yaml
rule_files: [rules.yaml]
evaluation_interval: 1m
tests:
  - name: calls are judged apart for migrated and native volumes
    interval: 1m
    input_series:
      - series: csi_sidecar_duration_seconds_count{job="j", driver_name="d", method_name="CreateVolume", migrated="true", grpc_status_code="OK"}
        values: 0+60x60
      - series: csi_sidecar_duration_seconds_count{job="j", driver_name="d", method_name="CreateVolume", migrated="true", grpc_status_code="Internal"}
        values: 0+60x60
      - series: csi_sidecar_duration_seconds_count{job="j", driver_name="d", method_name="CreateVolume", migrated="false", grpc_status_code="OK"}
        values: 0+60x60
      - series: csi_sidecar_duration_seconds_count{job="j", driver_name="d", method_name="Probe", migrated="false", grpc_status_code="Internal"}
        values: 0+60x60
      - series: csi_sidecar_duration_seconds_bucket{job="j", driver_name="d", method_name="CreateVolume", migrated="true", le="60"}
        values: 0+60x60
      - series: csi_sidecar_duration_seconds_bucket{job="j", driver_name="d", method_name="CreateVolume", migrated="true", le="120"}
        values: 0+120x60
      - series: csi_sidecar_duration_seconds_bucket{job="j", driver_name="d", method_name="CreateVolume", migrated="true", le="+Inf"}
        values: 0+120x60
      - series: csi_sidecar_duration_seconds_bucket{job="j", driver_name="d", method_name="CreateVolume", migrated="false", le="60"}
        values: 0+60x60
      - series: csi_sidecar_duration_seconds_bucket{job="j", driver_name="d", method_name="CreateVolume", migrated="false", le="+Inf"}
        values: 0+60x60
    promql_expr_test:
      - expr: sum by (migrated) (outrigger:call_failures:ratio_rate15m)
        eval_time: 30m
        exp_samples:
          - {labels: '{migrated="true"}', value: 0.5}
          - {labels: '{migrated="false"}', value: 0}
    alert_rule_test:
      - {alertname: OutriggerCallsFailing, eval_time: 15m}
      - alertname: OutriggerCallsFailing
        eval_time: 40m
        exp_alerts:
          - exp_labels: &migrated {severity: warning, job: j, driver_name: d, method_name: CreateVolume, migrated: "true"}
            exp_annotations: {<<: &stuck {command: kubectl outrigger stuck -A, runbook_url: "docs/troubleshooting.md#alerts"}, summary: d fails over a quarter of CreateVolume (migrated=true).}
      - alertname: OutriggerCallsSlow
        eval_time: 40m
        exp_alerts:
          - exp_labels: *migrated
            exp_annotations: {<<: *stuck, summary: d takes over a minute for CreateVolume (migrated=true).}

  - name: a hand-over is no alarm, and neither are other programs
    interval: 1m
    input_series:
      - {series: 'csi_sidecar_build_info{job="j", instance="a", program="csi-attacher"}', values: 1+0x30}
      - {series: 'csi_sidecar_build_info{job="j", instance="b", program="csi-attacher"}', values: 1+0x30}
      - {series: 'leader_election_master_status{job="j", instance="a"}', values: 1+0x4 0+0x25}
      - {series: 'leader_election_master_status{job="j", instance="b"}', values: 0+0x6 1+0x9 0+0x13}
      - {series: 'leader_election_master_status{job="j", instance="scheduler"}', values: 0+0x30}
      - {series: 'up{job="j", instance="c"}', values: 0+0x30}
      - {series: 'up{job="other", instance="scheduler"}', values: 0+0x30}
    alert_rule_test:
      - {alertname: OutriggerNoLeader, eval_time: 6m}
      - {alertname: OutriggerNoLeader, eval_time: 15m}
      - alertname: OutriggerNoLeader
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: critical, job: j, program: csi-attacher}
            exp_annotations: {<<: *stuck, summary: "No replica of csi-attacher leads, so none works."}
      - alertname: OutriggerSidecarDown
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, job: j, instance: c}
            exp_annotations: {<<: *stuck, summary: The sidecar at c does not answer.}

  - name: a lasting fault fires, and a healthy sidecar does not
    interval: 1m
    input_series:
      - {series: 'csi_sidecar_driver_connected{job="j", instance="a"}', values: 0+0x30}
      - {series: 'csi_sidecar_driver_connected{job="j", instance="b"}', values: 1+0x27 0+0x2}
      - {series: 'csi_sidecar_registered{job="j", instance="a"}', values: 0+0x30}
      - {series: 'csi_sidecar_registered{job="j", instance="b"}', values: 0 1+0x29}
      - {series: 'csi_sidecar_oldest_waiting_seconds{job="j", operation="delete"}', values: 0+60x30}
      - {series: 'csi_sidecar_oldest_waiting_seconds{job="j", operation="provision"}', values: 800+0x30}
    alert_rule_test:
      - alertname: OutriggerDriverAway
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, job: j, instance: a}
            exp_annotations: {<<: *stuck, summary: The sidecar at a cannot reach its driver.}
      - alertname: OutriggerNotRegistered
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, job: j, instance: a}
            exp_annotations: {<<: *stuck, summary: "The kubelet has not registered the driver at a, so that node cannot mount its volumes."}
      - alertname: OutriggerBacklog
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, job: j, operation: delete}
            exp_annotations: {<<: *stuck, summary: Work in the queue delete has waited for over 15 minutes.}

  - name: a snapshot may upload for hours, and its failing calls count
    interval: 1m
    input_series:
      - {series: 'csi_sidecar_oldest_waiting_seconds{job="j", operation="snapshot"}', values: 0+60x200}
      - {series: 'csi_sidecar_oldest_waiting_seconds{job="j", operation="volume-group-snapshot"}', values: 7200+0x200}
      - series: csi_sidecar_duration_seconds_count{job="j", driver_name="d", method_name="DeleteSnapshot", migrated="false", grpc_status_code="Internal"}
        values: 0+60x60
    alert_rule_test:
      - {alertname: OutriggerBacklog, eval_time: 60m}
      - {alertname: OutriggerSnapshotSlow, eval_time: 60m}
      - alertname: OutriggerSnapshotSlow
        eval_time: 200m
        exp_alerts:
          - exp_labels: {severity: warning, job: j, operation: snapshot}
            exp_annotations: {<<: *stuck, summary: A snapshot in the queue snapshot has waited for over 3 hours to be ready or deleted.}
      - alertname: OutriggerCallsFailing
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, job: j, driver_name: d, method_name: DeleteSnapshot, migrated: "false"}
            exp_annotations: {<<: *stuck, summary: d fails over a quarter of DeleteSnapshot (migrated=false).}

  - name: what a former leader last saw is ignored
    interval: 1m
    input_series:
      - {series: 'leader_election_master_status{job="j", instance="old"}', values: 0+0x70}
      - {series: 'csi_sidecar_journal_active{job="j", instance="old"}', values: 0+0x70}
      - {series: 'csi_sidecar_journal_unsettled_entries{job="j", instance="old"}', values: 5+0x70}
      - {series: 'csi_sidecar_journal_stuck_volume{job="j", instance="old", volume="v"}', values: 1+0x70}
      # This one runs without an election.
      - {series: 'csi_sidecar_permission_missing{job="j", instance="a", verb="get", resource="secrets"}', values: 1+0x70}
      - {series: 'csi_sidecar_permission_missing{job="j", instance="a", verb="list", resource="nodes"}', values: 0+0x70}
      - {series: 'csi_sidecar_permission_missing{job="j", instance="a", verb="delete", resource="leases", optional="true"}', values: 1+0x70}
      - {series: 'csi_sidecar_journal_active{job="j", instance="a"}', values: 0+0x70}
      - {series: 'csi_sidecar_journal_unsettled_entries{job="j", instance="a"}', values: 2+0x70}
      - {series: 'csi_sidecar_journal_stuck_volume{job="j", instance="a", volume="v"}', values: 1+0x70}
      - {series: 'csi_sidecar_journal_stuck_volume{job="j", instance="a"}', values: 0+0x70}
    alert_rule_test:
      - alertname: OutriggerPermissionMissing
        eval_time: 70m
        exp_alerts:
          - exp_labels: {severity: warning, job: j, instance: a, verb: get, resource: secrets}
            exp_annotations: {<<: &check {command: kubectl outrigger check -A, runbook_url: "docs/troubleshooting.md#alerts"}, summary: The role lacks get on secrets.}
      - alertname: OutriggerJournalOff
        eval_time: 70m
        exp_alerts:
          - exp_labels: {severity: warning, job: j, instance: a}
            exp_annotations: {<<: *check, summary: "The provisioner's journal is off, so a crash can leak volumes."}
      - {alertname: OutriggerVolumesUnsettled, eval_time: 50m}
      - alertname: OutriggerVolumesUnsettled
        eval_time: 70m
        exp_alerts:
          - exp_labels: {severity: warning, job: j, instance: a}
            exp_annotations: {<<: &orphans {command: kubectl outrigger orphans -A, runbook_url: "docs/troubleshooting.md#alerts"}, summary: 2 volumes may exist that no PV records.}
      - alertname: OutriggerVolumeStuck
        eval_time: 70m
        exp_alerts:
          - exp_labels: {severity: warning, job: j, instance: a, volume: v}
            exp_annotations: {<<: *orphans, summary: "The volume v may exist, and the provisioner cannot reach it."}

  - name: a topology conflict fires for its key until it ends
    interval: 1m
    input_series:
      - {series: 'csi_sidecar_topology_conflict{job="j", instance="a", key="zone"}', values: 1+0x19 0+0x10}
      - {series: 'csi_sidecar_topology_conflict{job="j", instance="a", key="rack"}', values: 0+0x30}
    alert_rule_test:
      - {alertname: OutriggerTopologyConflict, eval_time: 4m}
      - alertname: OutriggerTopologyConflict
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, job: j, instance: a, key: zone}
            exp_annotations: {<<: *stuck, summary: The driver at a reports a value for zone that the kubelet would refuse at its next registration.}
      - {alertname: OutriggerTopologyConflict, eval_time: 25m}

  - name: orphans fire after an hour and until they are gone, but not on a former leader
    interval: 1m
    input_series:
      - {series: 'leader_election_master_status{job="j", instance="old"}', values: 0+0x90}
      - {series: 'csi_sidecar_orphan_volumes{job="j", instance="old"}', values: 5+0x90}
      - {series: 'leader_election_master_status{job="j", instance="a"}', values: 1+0x90}
      - {series: 'csi_sidecar_orphan_volumes{job="j", instance="a"}', values: 2+0x79 0+0x10}
      # These two run on nodes, without an election.
      - {series: 'csi_sidecar_orphan_volumes{job="j", instance="b"}', values: 3+0x79 0+0x10}
      - {series: 'csi_sidecar_orphan_volumes{job="j", instance="c"}', values: 0+0x90}
    alert_rule_test:
      - {alertname: OutriggerOrphanVolumes, eval_time: 50m}
      - alertname: OutriggerOrphanVolumes
        eval_time: 70m
        exp_alerts:
          - exp_labels: {severity: warning, job: j, instance: a}
            exp_annotations: {<<: *orphans, summary: 2 volumes are kept that no claim wants. Their PVs have the label journal.outrigger/orphan=true.}
          - exp_labels: {severity: warning, job: j, instance: b}
            exp_annotations: {<<: *orphans, summary: 3 volumes are kept that no claim wants. Their PVs have the label journal.outrigger/orphan=true.}
      - {alertname: OutriggerOrphanVolumes, eval_time: 85m}
