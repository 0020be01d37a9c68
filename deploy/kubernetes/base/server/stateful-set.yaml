# A StatefulSet, so that each replica keeps its model cache on any kind of storage.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: samebit
spec:
  serviceName: samebit
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/name: samebit
      app.kubernetes.io/component: server
  template:
    metadata:
      labels:
        app.kubernetes.io/name: samebit
        app.kubernetes.io/component: server
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 135 # more than preStop plus --drain-timeout
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: samebit
              app.kubernetes.io/component: server
      containers:
        - name: samebit
          image: samebit:cpu
          command: [launch_server]
          args:
            - --model-path=$(MODEL)
            - "--host=::" # IPv4 and IPv6
            - --port=30000
            - --drain-timeout=120
            - --log-format=json
          envFrom:
            - configMapRef: {name: samebit}
          env:
            - name: SAMEBIT_API_KEY
              valueFrom:
                secretKeyRef: {name: samebit, key: api-key}
            - name: SAMEBIT_ADMIN_API_KEY
              valueFrom:
                secretKeyRef: {name: samebit, key: admin-api-key}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: samebit, key: hf-token, optional: true}
          ports:
            - {name: http, containerPort: 30000}
          startupProbe: # half an hour, to download and load the model
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 360
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            failureThreshold: 2
            timeoutSeconds: 5
          livenessProbe: # of the first process. That watches the others, and exits if one hangs
            httpGet: {path: /live, port: http}
            periodSeconds: 10
            failureThreshold: 6
            timeoutSeconds: 5
          lifecycle:
            preStop: # SIGTERM turns new requests away, so routing has to hear of it first
              sleep: {seconds: 5}
          resources: # the threads and a CPU's KV pool are sized by the limits
            requests: {cpu: 4, memory: 8Gi}
            limits: {cpu: 4, memory: 8Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: tmp
          emptyDir: {}
  volumeClaimTemplates:
    - metadata:
        name: cache
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
