# For `promtool test rules`: one server is sound, and the other has every trouble.
rule_files: [../../deploy/monitoring/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'matchserve_build_info{instance="a", model="good", build="good", fingerprint="1"}', values: 1+0x90}
      - {series: 'matchserve_requests_total{instance="a", build="good", outcome="ok"}', values: 0+100x90}
      - {series: 'matchserve_requests_total{instance="a", build="good", outcome="failed"}', values: 0+0x90}
      - {series: 'matchserve_requests_total{instance="a", build="good", outcome="bad_image"}', values: 0+1x90}
      - {series: 'matchserve_requests_total{instance="a", build="good", outcome="not_cached"}', values: 0+90x90}
      - {series: 'matchserve_matches_bucket{build="good", le="16"}', values: 0+10x90}
      - {series: 'matchserve_matches_count{build="good"}', values: 0+100x90}
      - {series: 'nv_inference_pending_request_count{instance="a", model="good"}', values: 2+0x90}
      - {series: 'nv_inference_pending_request_count{instance="a", model="not_ours"}', values: 99+0x90}

      - {series: 'matchserve_build_info{instance="b", model="bad", build="bad", fingerprint="1"}', values: 1+0x90}
      - {series: 'matchserve_build_info{instance="c", model="bad", build="bad", fingerprint="2"}', values: 1+0x90}
      - {series: 'matchserve_requests_total{instance="b", build="bad", outcome="failed"}', values: 0+0x77 1+0x12}
      - {series: 'matchserve_requests_total{instance="b", build="bad", outcome="busy"}', values: 0+5x90}
      - {series: 'matchserve_requests_total{instance="b", build="bad", outcome="bad_image"}', values: 0+5x90}
      - {series: 'matchserve_matches_bucket{build="bad", le="16"}', values: 0+99x90}
      - {series: 'matchserve_matches_count{build="bad"}', values: 0+100x90}
      - {series: 'nv_inference_pending_request_count{instance="b", model="bad"}', values: 32+0x90}
    promql_expr_test:
      - expr: count by (alertname, build, model) (ALERTS{alertstate="firing"})
        eval_time: 80m
        exp_samples:
          - {labels: '{alertname="MatchserveFailing", build="bad"}', value: 1}
          - {labels: '{alertname="MatchserveQueueing", model="bad"}', value: 1}
          - {labels: '{alertname="MatchserveShortOfMemory", build="bad"}', value: 1}
          - {labels: '{alertname="MatchserveBadInput", build="bad"}', value: 1}
          - {labels: '{alertname="MatchserveFewMatches", build="bad"}', value: 1}
          - {labels: '{alertname="MatchserveMixedBuilds", build="bad"}', value: 1}
      - expr: count by (alertname) (ALERTS{alertstate="firing", alertname="MatchserveAbsent"})
        eval_time: 110m
        exp_samples:
          - {labels: '{alertname="MatchserveAbsent"}', value: 1}
