# docs/guides/monitoring.md says what to do about each. The latency limits are starting points: set your own.
groups:
  - name: upwell-availability
    rules:
      - alert: UpwellDown
        expr: absent(up{job="upwell-gateway"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No gateway answers.

      # A variant that waits for its roll-out, or has been replaced, needs no server.
      - alert: UpwellNoReadyReplica
        expr: |
          sum by (namespace, variant) (gateway_variant_replicas{state="ready"}) == 0
          and max by (namespace, variant) (gateway_variant_in_service) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No server of the variant {{ $labels.variant }} is ready.

      # Triton's metrics port opens only once the model has loaded.
      - alert: UpwellTargetDown
        expr: up{job=~"upwell-.+"} == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not answer."

      # Triton goes on answering beside a dead engine, whose series are then absent.
      - alert: UpwellEngineDown
        expr: up{job="upwell-triton"} == 1 unless on (job, instance) llm_kv_blocks_total
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Triton at {{ $labels.instance }} has no engine.

      - alert: UpwellLlmMissing
        expr: |
          (max_over_time(llm_kv_blocks_total[1h]) unless llm_kv_blocks_total)
          and on (job, instance) llm_kv_blocks_total
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model_name }} has no engine at {{ $labels.instance }}, where another LLM serves."

      - alert: UpwellEngineRestarting
        expr: resets(llm_prompt_tokens_total[30m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: The engine at {{ $labels.instance }} restarted {{ $value }} times in 30 minutes.

  - name: upwell-errors
    rules:
      - alert: UpwellEngineErrors
        expr: |
          sum by (namespace, model_name) (rate(llm_requests_total{outcome="error"}[5m]))
          / sum by (namespace, model_name) (rate(llm_requests_total{outcome=~"success|error"}[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model_name }} fails {{ $value | humanizePercentage }} of requests."

      - alert: UpwellVariantErrors
        expr: |
          sum by (namespace, variant) (rate(gateway_variant_requests_total{outcome="error"}[5m]))
          / sum by (namespace, variant) (rate(gateway_variant_requests_total{outcome=~"ok|error"}[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The variant {{ $labels.variant }} fails {{ $value | humanizePercentage }} of requests.

      - alert: UpwellCanaryRolledBack
        expr: |
          gateway_canary_state{state="rolled_back"} == 1
          and min_over_time(gateway_canary_state{state="rolled_back"}[1h]) == 0
        labels: {severity: warning}
        annotations:
          summary: The canary of {{ $labels.variant }} was rolled back.

      - alert: UpwellCacheErrors
        expr: sum by (namespace) (rate(gateway_cache_errors_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The response cache cannot use its Redis.

  - name: upwell-capacity
    rules:
      - alert: UpwellRefusingRequests
        expr: |
          sum by (namespace, model_name) (rate(llm_requests_total{outcome="unavailable"}[5m]))
          / sum by (namespace, model_name) (rate(llm_requests_total[5m])) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model_name }} refuses {{ $value | humanizePercentage }} of requests."

      - alert: UpwellQueueBacklog
        expr: llm_waiting_requests > llm_active_requests
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: More requests wait than run at {{ $labels.instance }}.

      - alert: UpwellSlowFirstToken
        expr: |
          histogram_quantile(0.99,
            sum by (namespace, model_name, le) (rate(llm_time_to_first_token_seconds_bucket[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The p99 time to a first token of {{ $labels.model_name }} is above 5 s.

      - alert: UpwellSlowTokens
        expr: |
          histogram_quantile(0.99,
            sum by (namespace, model_name, le) (rate(llm_time_per_output_token_seconds_bucket[5m]))) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The p99 time between tokens of {{ $labels.model_name }} is above 250 ms.

      # A full pool alone costs nothing. Preemption does.
      - alert: UpwellKvCacheFull
        expr: |
          avg_over_time(llm_kv_blocks_used[5m]) / llm_kv_blocks_total > 0.9
          and rate(llm_preemptions_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The KV pool at {{ $labels.instance }} is full, and requests are being preempted.

      - alert: UpwellKernelFallback
        expr: llm_kernel_fallback == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.part }} runs on the slow reference path at {{ $labels.instance }}."

      # The engine takes 90% on purpose.
      - alert: UpwellGpuMemoryFull
        expr: |
          nv_gpu_memory_used_bytes{job="upwell-triton"} / nv_gpu_memory_total_bytes{job="upwell-triton"} > 0.98
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.gpu_uuid }} at {{ $labels.instance }} is almost out of memory."
