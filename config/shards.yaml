# A cluster watched in four shards, with a replica in front: readers use the Service cachewatch-whole.
# It needs Kubernetes 1.28 or later, and the namespace, account and Secret of deployment.yaml, whose Deployment it replaces.
# The count stands in three places: `replicas`, SHARD and `shards`.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: cachewatch-shards
rules:
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: cachewatch-shards
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: cachewatch-shards
subjects:
  - kind: ServiceAccount
    name: cachewatch
    namespace: cachewatch
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: cachewatch-shards
  namespace: cachewatch
data:
  shard.toml: |
    listen = "0.0.0.0:9470"
    token_file = "/etc/cachewatch-tokens/tokens"
    state_dir = "/var/lib/cachewatch"
    log_format = "json"

    [sources.cluster]
    type = "kubernetes"
    resources = ["pods", "services", "nodes", "deployments.apps"]
    shard_env = "SHARD"
  whole.toml: |
    listen = "0.0.0.0:9470"
    token_file = "/etc/cachewatch-tokens/tokens"
    state_dir = "/var/lib/cachewatch"
    log_format = "json"

    [sources.shards]
    type = "upstream"
    token_file = "/etc/cachewatch-tokens/tokens"
    shards = [
      "http://cachewatch-shard-1.cachewatch-shard:9470",
      "http://cachewatch-shard-2.cachewatch-shard:9470",
      "http://cachewatch-shard-3.cachewatch-shard:9470",
      "http://cachewatch-shard-4.cachewatch-shard:9470",
    ]
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: cachewatch-shard
  namespace: cachewatch
spec:
  replicas: 4
  ordinals: {start: 1}  # as shards are counted
  podManagementPolicy: Parallel
  serviceName: cachewatch-shard
  selector:
    matchLabels:
      app.kubernetes.io/name: cachewatch-shard
  template:
    metadata:
      labels:
        app.kubernetes.io/name: cachewatch-shard
    spec:
      serviceAccountName: cachewatch
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: cachewatch
          image: cachewatch:0.2.0  # Built from config/Dockerfile; put your registry in front.
          args: [serve, /etc/cachewatch/shard.toml]
          env:
            - name: ORDINAL
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['apps.kubernetes.io/pod-index']
            - {name: SHARD, value: $(ORDINAL)/4}
          ports:
            - name: http
              containerPort: 9470
          # The port opens before the first sync, however long that takes, and /livez ignores the upstream.
          startupProbe:
            httpGet: {path: /livez, port: http}
            periodSeconds: 1
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /livez, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: config, mountPath: /etc/cachewatch, readOnly: true}
            - {name: tokens, mountPath: /etc/cachewatch-tokens, readOnly: true}
            - {name: state, mountPath: /var/lib/cachewatch}
      volumes:
        - name: config
          configMap: {name: cachewatch-shards}
        - name: tokens
          secret: {secretName: cachewatch-tokens}
        - name: state
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: cachewatch-shard
  namespace: cachewatch
spec:
  clusterIP: None
  publishNotReadyAddresses: true  # a shard says for itself how stale it is
  selector:
    app.kubernetes.io/name: cachewatch-shard
  ports:
    - name: http
      port: 9470
      targetPort: http
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: cachewatch-whole
  namespace: cachewatch
spec:
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: cachewatch-whole
  template:
    metadata:
      labels:
        app.kubernetes.io/name: cachewatch-whole
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: cachewatch
          image: cachewatch:0.2.0  # Built from config/Dockerfile; put your registry in front.
          args: [serve, /etc/cachewatch/whole.toml]
          ports:
            - name: http
              containerPort: 9470
          # The port opens before the first sync, however long that takes, and /livez ignores the upstream.
          startupProbe:
            httpGet: {path: /livez, port: http}
            periodSeconds: 1
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /livez, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: config, mountPath: /etc/cachewatch, readOnly: true}
            - {name: tokens, mountPath: /etc/cachewatch-tokens, readOnly: true}
            - {name: state, mountPath: /var/lib/cachewatch}
      volumes:
        - name: config
          configMap: {name: cachewatch-shards}
        - name: tokens
          secret: {secretName: cachewatch-tokens}
        - name: state
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: cachewatch-whole
  namespace: cachewatch
spec:
  selector:
    app.kubernetes.io/name: cachewatch-whole
  ports:
    - name: http
      port: 9470
      targetPort: http
