# Add these jobs to your Prometheus. The alert rules rely on their names, and the autoscaler on the labels
# `namespace` and `pod`. Pods that are not ready are scraped too, since that is when their metrics matter.
scrape_configs:
  - job_name: upwell-triton
    scrape_interval: 15s
    kubernetes_sd_configs: &pods
      - role: pod
        selectors:
          - {role: pod, label: app.kubernetes.io/name=upwell}
    relabel_configs:
      - {source_labels: [__meta_kubernetes_pod_container_port_name], regex: metrics, action: keep}
      - &running {source_labels: [__meta_kubernetes_pod_phase], regex: Running, action: keep}
      - &namespace {source_labels: [__meta_kubernetes_namespace], target_label: namespace}
      - &pod {source_labels: [__meta_kubernetes_pod_name], target_label: pod}

  - job_name: upwell-gateway
    scrape_interval: 15s
    kubernetes_sd_configs: *pods
    relabel_configs:
      - {source_labels: [__meta_kubernetes_pod_container_port_name], regex: gateway, action: keep}
      - *running
      - *namespace
      - *pod
