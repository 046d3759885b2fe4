# promtool test rules docker/monitoring/alerts.test.yaml
# Each alert has a case that must fire, beside a near miss that must not.
rule_files: [alerts.yaml]
evaluation_interval: 1m

tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="upwell-gateway",instance="a"}', values: 0x20}
      - {series: 'up{job="upwell-gateway",instance="b"}', values: 1x5 0x14}
    alert_rule_test:
      - {alertname: UpwellDown, eval_time: 7m}
      - alertname: UpwellDown
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "No gateway answers."}

  - interval: 1m
    input_series:
      - {series: 'gateway_variant_replicas{variant="new",state="ready",instance="a"}', values: 0x9}
      - {series: 'gateway_variant_replicas{variant="new",state="down",instance="a"}', values: 1x9}
      - {series: 'gateway_variant_replicas{variant="old",state="ready",instance="a"}', values: 0x9}
      - {series: 'gateway_variant_replicas{variant="old",state="ready",instance="b"}', values: 1x9}
      - {series: 'gateway_variant_replicas{variant="retired",state="ready",instance="a"}', values: 0x9}
      - {series: 'gateway_variant_in_service{variant="new",instance="a"}', values: 1x9}
      - {series: 'gateway_variant_in_service{variant="old",instance="a"}', values: 1x9}
      - {series: 'gateway_variant_in_service{variant="retired",instance="a"}', values: 0x9}
    alert_rule_test:
      - {alertname: UpwellNoReadyReplica, eval_time: 1m}
      - alertname: UpwellNoReadyReplica
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, variant: new}
            exp_annotations: {summary: "No server of the variant new is ready."}

  - interval: 1m
    input_series:
      - {series: 'up{job="upwell-triton",instance="a"}', values: 0x20}
      - {series: 'up{job="upwell-triton",instance="loading"}', values: 0x10 1x9}
      - {series: 'up{job="other",instance="c"}', values: 0x20}
    alert_rule_test:
      - {alertname: UpwellTargetDown, eval_time: 14m}
      - alertname: UpwellTargetDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: upwell-triton, instance: a}
            exp_annotations: {summary: "a does not answer."}

  - interval: 1m
    input_series:
      - {series: 'up{job="upwell-triton",instance="a"}', values: 1x9}
      - {series: 'llm_kv_blocks_total{job="upwell-triton",instance="a",model_name="m"}', values: 64x2 stale}
      - {series: 'up{job="upwell-triton",instance="b"}', values: 1x9}
      - {series: 'llm_kv_blocks_total{job="upwell-triton",instance="b",model_name="m"}', values: 64x9}
      - {series: 'up{job="upwell-triton",instance="loading"}', values: 0x9}
    alert_rule_test:
      - {alertname: UpwellEngineDown, eval_time: 4m}
      - alertname: UpwellEngineDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, job: upwell-triton, instance: a}
            exp_annotations: {summary: "Triton at a has no engine."}

  - interval: 1m
    input_series:
      - {series: 'llm_kv_blocks_total{job="upwell-triton",instance="a",model_name="m"}', values: 64x2 stale}
      - {series: 'llm_kv_blocks_total{job="upwell-triton",instance="a",model_name="n"}', values: 64x9}
      - {series: 'llm_kv_blocks_total{job="upwell-triton",instance="alone",model_name="m"}', values: 64x2 stale}
    alert_rule_test:
      - {alertname: UpwellLlmMissing, eval_time: 4m}
      - alertname: UpwellLlmMissing
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, job: upwell-triton, instance: a, model_name: m}
            exp_annotations: {summary: "m has no engine at a, where another LLM serves."}

  - interval: 1m
    input_series:
      - {series: 'llm_prompt_tokens_total{instance="a"}', values: 9 0 9 0 9 0}
      - {series: 'llm_prompt_tokens_total{instance="b"}', values: 9 0 9 0 9 9}
    alert_rule_test:
      - {alertname: UpwellEngineRestarting, eval_time: 4m}
      - alertname: UpwellEngineRestarting
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "The engine at a restarted 3 times in 30 minutes."}

  # Bad requests neither count as errors nor hide them.
  - interval: 1m
    input_series:
      - {series: 'llm_requests_total{model_name="m",outcome="error"}', values: 0+10x20}
      - {series: 'llm_requests_total{model_name="m",outcome="success"}', values: 0+90x20}
      - {series: 'llm_requests_total{model_name="m",outcome="invalid"}', values: 0+900x20}
      - {series: 'llm_requests_total{model_name="n",outcome="error"}', values: 0+4x20}
      - {series: 'llm_requests_total{model_name="n",outcome="success"}', values: 0+96x20}
    alert_rule_test:
      - {alertname: UpwellEngineErrors, eval_time: 5m}
      - alertname: UpwellEngineErrors
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, model_name: m}
            exp_annotations: {summary: "m fails 10% of requests."}

  - interval: 1m
    input_series:
      - {series: 'gateway_variant_requests_total{variant="new",outcome="error"}', values: 0+10x20}
      - {series: 'gateway_variant_requests_total{variant="new",outcome="ok"}', values: 0+90x20}
      - {series: 'gateway_variant_requests_total{variant="new",outcome="cached"}', values: 0+900x20}
      - {series: 'gateway_variant_requests_total{variant="old",outcome="error"}', values: 0+4x20}
      - {series: 'gateway_variant_requests_total{variant="old",outcome="ok"}', values: 0+96x20}
    alert_rule_test:
      - {alertname: UpwellVariantErrors, eval_time: 5m}
      - alertname: UpwellVariantErrors
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, variant: new}
            exp_annotations: {summary: "The variant new fails 10% of requests."}

  # It ends by itself, and a restarted gateway does not raise an old one again.
  - interval: 1m
    input_series:
      - {series: 'gateway_canary_state{variant="new",state="rolled_back"}', values: 0x4 1x70}
      - {series: 'gateway_canary_state{variant="old",state="rolled_back"}', values: 1x75}
      - {series: 'gateway_canary_state{variant="good",state="promoted"}', values: 0x4 1x70}
    alert_rule_test:
      - {alertname: UpwellCanaryRolledBack, eval_time: 4m}
      - alertname: UpwellCanaryRolledBack
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, variant: new, state: rolled_back}
            exp_annotations: {summary: "The canary of new was rolled back."}
      - {alertname: UpwellCanaryRolledBack, eval_time: 70m}

  - interval: 1m
    input_series:
      - {series: 'gateway_cache_errors_total{namespace="a"}', values: 0+1x20}
      - {series: 'gateway_cache_errors_total{namespace="b"}', values: 0 9x19}
    alert_rule_test:
      - {alertname: UpwellCacheErrors, eval_time: 10m}
      - alertname: UpwellCacheErrors
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: a}
            exp_annotations: {summary: "The response cache cannot use its Redis."}

  - interval: 1m
    input_series:
      - {series: 'llm_requests_total{model_name="m",outcome="unavailable"}', values: 0+2x20}
      - {series: 'llm_requests_total{model_name="m",outcome="success"}', values: 0+98x20}
      - {series: 'llm_requests_total{model_name="n",outcome="unavailable"}', values: 0+1x20}
      - {series: 'llm_requests_total{model_name="n",outcome="success"}', values: 0+199x20}
    alert_rule_test:
      - {alertname: UpwellRefusingRequests, eval_time: 10m}
      - alertname: UpwellRefusingRequests
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, model_name: m}
            exp_annotations: {summary: "m refuses 2% of requests."}

  - interval: 1m
    input_series:
      - {series: 'llm_waiting_requests{instance="a"}', values: 65x20}
      - {series: 'llm_active_requests{instance="a"}', values: 64x20}
      - {series: 'llm_waiting_requests{instance="idle"}', values: 0x20}
      - {series: 'llm_active_requests{instance="idle"}', values: 0x20}
    alert_rule_test:
      - {alertname: UpwellQueueBacklog, eval_time: 9m}
      - alertname: UpwellQueueBacklog
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "More requests wait than run at a."}

  - interval: 1m
    input_series:
      - {series: 'llm_time_to_first_token_seconds_bucket{model_name="m",le="5"}', values: 0+980x20}
      - {series: 'llm_time_to_first_token_seconds_bucket{model_name="m",le="7.5"}', values: 0+1000x20}
      - {series: 'llm_time_to_first_token_seconds_bucket{model_name="m",le="+Inf"}', values: 0+1000x20}
      - {series: 'llm_time_to_first_token_seconds_bucket{model_name="n",le="5"}', values: 0+995x20}
      - {series: 'llm_time_to_first_token_seconds_bucket{model_name="n",le="7.5"}', values: 0+1000x20}
      - {series: 'llm_time_to_first_token_seconds_bucket{model_name="n",le="+Inf"}', values: 0+1000x20}
    alert_rule_test:
      - {alertname: UpwellSlowFirstToken, eval_time: 10m}
      - alertname: UpwellSlowFirstToken
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, model_name: m}
            exp_annotations: {summary: "The p99 time to a first token of m is above 5 s."}

  - interval: 1m
    input_series:
      - {series: 'llm_time_per_output_token_seconds_bucket{model_name="m",le="0.25"}', values: 0+980x20}
      - {series: 'llm_time_per_output_token_seconds_bucket{model_name="m",le="0.5"}', values: 0+1000x20}
      - {series: 'llm_time_per_output_token_seconds_bucket{model_name="m",le="+Inf"}', values: 0+1000x20}
      - {series: 'llm_time_per_output_token_seconds_bucket{model_name="n",le="0.25"}', values: 0+995x20}
      - {series: 'llm_time_per_output_token_seconds_bucket{model_name="n",le="0.5"}', values: 0+1000x20}
      - {series: 'llm_time_per_output_token_seconds_bucket{model_name="n",le="+Inf"}', values: 0+1000x20}
    alert_rule_test:
      - {alertname: UpwellSlowTokens, eval_time: 10m}
      - alertname: UpwellSlowTokens
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, model_name: m}
            exp_annotations: {summary: "The p99 time between tokens of m is above 250 ms."}

  - interval: 1m
    input_series:
      - {series: 'llm_kv_blocks_used{instance="a"}', values: 95x20}
      - {series: 'llm_kv_blocks_total{instance="a"}', values: 100x20}
      - {series: 'llm_preemptions_total{instance="a"}', values: 0+1x20}
      - {series: 'llm_kv_blocks_used{instance="b"}', values: 95x20}
      - {series: 'llm_kv_blocks_total{instance="b"}', values: 100x20}
      - {series: 'llm_preemptions_total{instance="b"}', values: 0x20}
    alert_rule_test:
      - {alertname: UpwellKvCacheFull, eval_time: 10m}
      - alertname: UpwellKvCacheFull
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "The KV pool at a is full, and requests are being preempted."}

  - interval: 1m
    input_series:
      - {series: 'llm_kernel_fallback{instance="a",part="attention"}', values: 0 1}
    alert_rule_test:
      - {alertname: UpwellKernelFallback, eval_time: 0m}
      - alertname: UpwellKernelFallback
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, part: attention}
            exp_annotations: {summary: "attention runs on the slow reference path at a."}

  - interval: 1m
    input_series:
      - {series: 'nv_gpu_memory_used_bytes{job="upwell-triton",instance="a",gpu_uuid="GPU-0"}', values: 99x20}
      - {series: 'nv_gpu_memory_total_bytes{job="upwell-triton",instance="a",gpu_uuid="GPU-0"}', values: 100x20}
      - {series: 'nv_gpu_memory_used_bytes{job="upwell-triton",instance="a",gpu_uuid="GPU-1"}', values: 92x20}
      - {series: 'nv_gpu_memory_total_bytes{job="upwell-triton",instance="a",gpu_uuid="GPU-1"}', values: 100x20}
    alert_rule_test:
      - {alertname: UpwellGpuMemoryFull, eval_time: 9m}
      - alertname: UpwellGpuMemoryFull
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, job: upwell-triton, instance: a, gpu_uuid: GPU-0}
            exp_annotations: {summary: "GPU-0 at a is almost out of memory."}
