# Conversations, cached answers, tasks and batch rows, shared by every replica.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: upwell-redis
spec:
  serviceName: upwell-redis
  selector:
    matchLabels: {app.kubernetes.io/component: redis}
  template:
    metadata:
      labels: {app.kubernetes.io/component: redis}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        fsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: redis
          image: redis:8.2-alpine
          # With no eviction policy, a full Redis refuses writes and forgets no task.
          args: [redis-server, --requirepass, $(REDISCLI_AUTH), --appendonly, "yes", --maxmemory, 512mb]
          env:
            - name: REDISCLI_AUTH
              valueFrom: {secretKeyRef: {name: upwell, key: redis-password}}
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe:
            exec: {command: [redis-cli, -e, ping]}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 100m}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 2Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: upwell-redis
spec:
  selector: {app.kubernetes.io/component: redis}
  ports:
    - {name: redis, port: 6379, targetPort: redis}
