# Serves KServe's v2 protocol from Triton's own HTTP port: POST /v2/models/llm_unary/infer.
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: upwell-kserve
  labels:
    # That port asks for no key, so it gets no ingress.
    networking.kserve.io/visibility: cluster-local
  annotations:
    # Knative allows a container one port, and the probes need the gateway's.
    # This name needs KServe 0.16. Earlier ones pass over it in silence, and know the mode as RawDeployment.
    serving.kserve.io/deploymentMode: Standard
spec:
  predictor:
    labels: {app.kubernetes.io/name: upwell}
    minReplicas: 1
    maxReplicas: 1
    automountServiceAccountToken: false
    enableServiceLinks: false
    securityContext:
      runAsNonRoot: true
      fsGroup: 1000
      seccompProfile: {type: RuntimeDefault}
    # 10 seconds before SIGTERM, 25 for open requests (--drain-timeout) and 5 to exit.
    terminationGracePeriodSeconds: 45
    containers:
      - name: kserve-container
        image: upwell:cpu
        # An API key guards only the gateway's port, and must not close the ones that KServe calls.
        args: [serve, --triton-host=0.0.0.0]
        env:
          - {name: PROTOCOL, value: v2}
          - {name: UPWELL_MODEL, value: HuggingFaceTB/SmolLM2-360M-Instruct}
        # KServe's Service maps the first to port 80, and keeps the others' numbers.
        ports:
          - {name: http, containerPort: 8000, protocol: TCP}
          - {name: grpc, containerPort: 8001, protocol: TCP}
          - {name: metrics, containerPort: 8002, protocol: TCP}
          - {name: gateway, containerPort: 9000, protocol: TCP}
        # These ask the engine. The bundled Triton's own health routes stay 200 beside a dead one.
        startupProbe:
          httpGet: {path: /health/ready, port: gateway}
          periodSeconds: 10
          timeoutSeconds: 10
          failureThreshold: 180
        readinessProbe:
          httpGet: {path: /health/ready, port: gateway}
          periodSeconds: 5
          timeoutSeconds: 10
          failureThreshold: 2
        livenessProbe:
          httpGet: {path: /health/live, port: gateway}
          periodSeconds: 15
          timeoutSeconds: 15
          failureThreshold: 6
        # SIGTERM refuses new requests at once, so first let the proxies learn that the pod is leaving.
        lifecycle:
          preStop:
            exec: {command: [sleep, "10"]}
        # The engine sizes its threads and its KV pool from these limits.
        resources:
          limits: {cpu: "4", memory: 8Gi}
          requests: {cpu: "4", memory: 8Gi}
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities: {drop: [ALL]}
        volumeMounts:
          - {name: home, mountPath: /home/upwell}
          - {name: tmp, mountPath: /tmp}
          - {name: shm, mountPath: /dev/shm}
    volumes:
      - {name: home, emptyDir: {}}
      - {name: tmp, emptyDir: {}}
      - {name: shm, emptyDir: {medium: Memory, sizeLimit: 2Gi}}
