# Values for prometheus-adapter's Helm chart: the metrics that the autoscalers read.
rules:
  custom:
    - seriesQuery: '{__name__=~"vllm:num_requests_(waiting|running)", job="samebit"}'
      resources:
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      name:
        matches: ^vllm:num_(.*)$
        as: samebit_${1}
      metricsQuery: sum by (<<.GroupBy>>) (avg_over_time(<<.Series>>{<<.LabelMatchers>>}[1m]))
    - seriesQuery: '{__name__=~"samebit:replica_(waiting|running)_choices", job="samebit"}'
      resources:
        overrides:
          namespace: {resource: namespace}
          replica_pod: {resource: pod} # from prometheus.yaml
      name:
        matches: ^samebit:(.*)$
        as: samebit_${1}
      metricsQuery: sum by (<<.GroupBy>>) (avg_over_time(<<.Series>>{<<.LabelMatchers>>}[1m]))
