# For compose.yaml. The alert rules rely on the two job names.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: upwell-triton
    static_configs:
      - targets: ["upwell:8002"]
  - job_name: upwell-gateway
    static_configs:
      - targets: ["upwell:9000"]
