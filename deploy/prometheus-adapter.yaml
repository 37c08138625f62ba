# Values for the prometheus-adapter Helm chart, which give the autoscaler its metric.
rules:
  custom:
    - seriesQuery: nv_inference_queue_duration_us{namespace!="",pod!=""}
      resources:
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      name:
        as: matchserve_queue_seconds_per_second
      # The mean number of requests that wait. Unlike the wait of one request, it is defined for an idle pod.
      metricsQuery: sum(rate(<<.Series>>{<<.LabelMatchers>>}[1m])) by (<<.GroupBy>>) / 1e6
