# Rules for Prometheus. docs/reference/metrics.md says what each means, and what to do about it.
groups:
  - name: matchserve
    rules:
      - alert: MatchserveFailing
        expr: sum by (instance, build) (increase(matchserve_requests_total{outcome="failed"}[5m])) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.build }} fails on {{ $labels.instance }}. Search its log for 'internal error'."

      - alert: MatchserveAbsent
        expr: absent(matchserve_build_info)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No server reports a loaded model.

      - alert: MatchserveQueueing
        # The mean number of requests that wait.
        expr: >-
          sum by (instance, model) (avg_over_time(nv_inference_pending_request_count[5m])) > 24
          and on (instance, model) matchserve_build_info
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests queue for {{ $labels.model }} on {{ $labels.instance }}. Add a server."

      - alert: MatchserveShortOfMemory
        expr: sum by (instance, build) (increase(matchserve_requests_total{outcome="busy"}[5m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} turns large requests away. Give it more memory, or add a server."

      - alert: MatchserveBadInput
        expr: >-
          sum by (build) (rate(matchserve_requests_total{outcome=~"bad_input|bad_image"}[10m]))
          / sum by (build) (rate(matchserve_requests_total[10m])) > 0.2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Over a fifth of the requests to {{ $labels.build }} are refused for their input."

      - alert: MatchserveFewMatches
        # Prometheus 3 stores the bound 16 as 16.0.
        expr: >-
          sum by (build) (rate(matchserve_matches_bucket{le=~"16([.]0)?"}[30m]))
          / sum by (build) (rate(matchserve_matches_count[30m])) > 0.9
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "Nine pairs in ten get 16 matches or fewer from {{ $labels.build }}. Look at the photos."

      - alert: MatchserveMixedBuilds
        expr: count by (build) (count by (build, fingerprint) (matchserve_build_info)) > 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "Servers have different builds of {{ $labels.build }}. Finish the rollout."
