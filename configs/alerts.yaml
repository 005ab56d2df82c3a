# Prometheus rules for the metrics that nanprobe adds to vLLM's own /metrics, or that
# `nanprobe status --prometheus` prints. Only the latter have the label `server`.
groups:
  - name: nanprobe
    rules:
      # One alert for each server, since a fault and the later reads of its KV blocks differ in cause.
      - alert: NanprobeIncident
        expr: sum by (job, instance, server) (increase(nanprobe_incidents_total{cause!="manual"}[15m])) > 0
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} recorded a numerical fault"
          description: Run `nanprobe show` on its incident folder.

      - alert: NanprobeFaultRecurs
        expr: >-
          sum by (job, instance, server) (increase(nanprobe_repeats_total[15m])) > 0
          unless sum by (job, instance, server) (increase(nanprobe_incidents_total{cause!="manual"}[15m])) > 0
        labels:
          severity: warning
        annotations:
          summary: "A known numerical fault goes on hitting requests on {{ $labels.instance }}"
          description: Run `nanprobe triage` on its incident folder.

      - alert: NanprobePoisoned
        expr: max by (job, instance, server) (nanprobe_poisoned) == 1
        for: 30s
        labels:
          severity: critical
        annotations:
          summary: "Requests on {{ $labels.instance }} are reading poisoned KV blocks"
          description: They will go on failing. Restart the server, with NANPROBE_CONTAIN=retry.

      - alert: NanprobeContainedRequests
        expr: sum by (job, instance, server, outcome) (increase(nanprobe_contained_requests_total{outcome=~"retried|failed"}[15m])) > 0
        labels:
          severity: warning
        annotations:
          summary: "Spoilt requests on {{ $labels.instance }} were {{ $labels.outcome }}"
          description: No bad token was sent. Run `nanprobe show` on its incident folder.

      - alert: NanprobeNotContaining
        expr: min by (job, instance, server) (nanprobe_containing) == 0
        for: 30m  # it is also 0 while the server starts
        labels:
          severity: warning
        annotations:
          summary: "Containment is set on {{ $labels.instance }}, but faults are only recorded"
          description: Run `nanprobe status`, which says why.

      - alert: NanprobeBlind
        # An old heartbeat in a state other than silent means that a textfile is no longer rewritten.
        expr: >-
          nanprobe_state{state=~"blind|silent"} == 1
          or ignoring (state) time() - nanprobe_heartbeat_timestamp_seconds > 300
          or nanprobe_workers == 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "nanprobe is not watching on {{ $labels.instance }}, or cannot write its folder"
          description: Look for lines that start with `nanprobe:` in the server's log.

      - alert: NanprobeLeftPaused
        expr: max by (job, instance, server) (nanprobe_state{state="paused"}) == 1
        for: 6h
        labels:
          severity: info
        annotations:
          summary: "Tracing is still paused on {{ $labels.instance }}"
          description: Run `nanprobe resume` on its incident folder.

      - alert: NanprobeFolderFull
        expr: >-
          max by (job, instance, server) (nanprobe_disk_used_bytes / nanprobe_disk_quota_bytes) > 0.8
          or max by (job, instance, server) (delta(nanprobe_unwritten_incidents[1h])) > 0
          or min by (job, instance, server) (nanprobe_folder_writable) == 0
        labels:
          severity: warning
        annotations:
          summary: "New incidents on {{ $labels.instance }} may lose their snapshots"
          description: Move old incidents away, or raise `disk_quota`.

      - alert: NanprobeEarlyWarning
        expr: sum by (job, instance, server, kind) (increase(nanprobe_early_warnings_total[1h])) > 0
        labels:
          severity: info
        annotations:
          summary: "Odd magnitudes on {{ $labels.instance }} ({{ $labels.kind }})"
          description: The server's log names the site.
