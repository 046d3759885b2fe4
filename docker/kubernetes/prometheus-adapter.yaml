# Values for the prometheus-adapter Helm chart. They give the autoscaler its metric, llm_open_requests.
# Active requests stop at the size of a batch, and waiting ones are zero until then: only the sum follows load.
rules:
  custom:
    - seriesQuery: 'llm_active_requests{namespace!="",pod!=""}'
      resources:
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      name:
        matches: ^llm_active_requests$
        as: llm_open_requests
      metricsQuery: >-
        sum by (<<.GroupBy>>) (avg_over_time(llm_active_requests{<<.LabelMatchers>>}[1m])
        + avg_over_time(llm_waiting_requests{<<.LabelMatchers>>}[1m]))
