# It needs a Secret named upwell, and your own image. See docs/guides/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
labels:
  - pairs: {app.kubernetes.io/name: upwell}
    includeSelectors: true
resources:
  - server.yaml
  - autoscaler.yaml
  - workers.yaml
  - redis.yaml
# Its name carries a hash of its contents, so a change here rolls the pods.
configMapGenerator:
  - name: upwell
    literals:
      - UPWELL_MODEL=HuggingFaceTB/SmolLM2-360M-Instruct
      - UPWELL_FLAGS=
