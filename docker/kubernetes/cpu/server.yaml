apiVersion: apps/v1
kind: Deployment
metadata:
  name: upwell
spec:
  # The autoscaler owns the number of replicas.
  selector:
    matchLabels: {app.kubernetes.io/component: server}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  # Longer than the 30 minutes that the start-up probe allows for a download and a load.
  progressDeadlineSeconds: 2400
  template:
    metadata:
      labels: {app.kubernetes.io/component: server}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      # 10 seconds before SIGTERM, 25 for open requests (--drain-timeout) and 5 to exit.
      terminationGracePeriodSeconds: 45
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/component: server}
      containers:
        - name: upwell
          image: upwell:cpu
          args: [serve]
          envFrom:
            - configMapRef: {name: upwell}
          env:
            - name: UPWELL_API_KEY
              valueFrom: {secretKeyRef: {name: upwell, key: api-key}}
            - name: HF_TOKEN
              valueFrom: {secretKeyRef: {name: upwell, key: hf-token, optional: true}}
            - name: REDIS_PASSWORD
              valueFrom: {secretKeyRef: {name: upwell, key: redis-password}}
            - name: UPWELL_REDIS
              value: redis://:$(REDIS_PASSWORD)@upwell-redis:6379/0
          # Triton's HTTP and gRPC ports ask for no key, and listen on loopback only.
          ports:
            - {name: gateway, containerPort: 9000}
            - {name: metrics, containerPort: 8002}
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
---
apiVersion: v1
kind: Service
metadata:
  name: upwell
spec:
  selector: {app.kubernetes.io/component: server}
  ports:
    - {name: http, port: 9000, targetPort: gateway}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: upwell
spec:
  maxUnavailable: 1
  # A pod that cannot start must not hold up a node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/component: server}
