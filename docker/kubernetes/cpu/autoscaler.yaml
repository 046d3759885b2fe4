apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: upwell
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: upwell}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    # Active plus waiting requests, from the rule in ../prometheus-adapter.yaml.
    - type: Pods
      pods:
        metric: {name: llm_open_requests}
        target: {type: AverageValue, averageValue: "16"}
  # A pod takes minutes to start, and takes its prefix cache with it when it goes.
  behavior:
    scaleUp:
      policies:
        - {type: Pods, value: 2, periodSeconds: 60}
    scaleDown:
      stabilizationWindowSeconds: 600
      policies:
        - {type: Pods, value: 1, periodSeconds: 120}
