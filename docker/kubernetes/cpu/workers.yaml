# Each worker loads the model itself, so batch rows and tasks never slow the servers' streams.
# A worker has no port to probe: it exits if its engine fails, and the others take its rows.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: upwell-worker
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/component: worker}
  # Rows can wait, so an update needs no spare capacity.
  strategy:
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
  template:
    metadata:
      labels: {app.kubernetes.io/component: worker}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: upwell
          image: upwell:cpu
          args: [worker, --model=$(UPWELL_MODEL)]
          envFrom:
            - configMapRef: {name: upwell}
          env:
            - name: HF_TOKEN
              valueFrom: {secretKeyRef: {name: upwell, key: hf-token, optional: true}}
            - name: REDIS_PASSWORD
              valueFrom: {secretKeyRef: {name: upwell, key: redis-password}}
            - name: UPWELL_REDIS
              value: redis://:$(REDIS_PASSWORD)@upwell-redis:6379/0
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
