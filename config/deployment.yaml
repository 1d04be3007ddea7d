# cachewatch in a cluster, watching that cluster. docs/operations.md has the steps.
# It needs a Secret of bearer tokens:
#   kubectl -n cachewatch create secret generic cachewatch-tokens --from-literal=tokens="$(openssl rand -hex 32)"
apiVersion: v1
kind: Namespace
metadata:
  name: cachewatch
  labels:
    pod-security.kubernetes.io/enforce: restricted
    pod-security.kubernetes.io/warn: restricted
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: cachewatch
  namespace: cachewatch
---
# Keep these rules in step with `resources` below.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: cachewatch
rules:
  - apiGroups: [""]
    resources: [pods, services, nodes]
    verbs: [list, watch]
  - apiGroups: [apps]
    resources: [deployments]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: cachewatch
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: cachewatch
subjects:
  - kind: ServiceAccount
    name: cachewatch
    namespace: cachewatch
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: cachewatch
  namespace: cachewatch
data:
  cachewatch.toml: |
    listen = "0.0.0.0:9470"
    token_file = "/etc/cachewatch-tokens/tokens"
    state_dir = "/var/lib/cachewatch"
    log_format = "json"

    # With no kubeconfig, the Pod's service account is used.
    [sources.cluster]
    type = "kubernetes"
    resources = ["pods", "services", "nodes", "deployments.apps"]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: cachewatch
  namespace: cachewatch
spec:
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: cachewatch
  template:
    metadata:
      labels:
        app.kubernetes.io/name: cachewatch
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
          args: [serve, /etc/cachewatch/cachewatch.toml]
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
          configMap: {name: cachewatch}
        - name: tokens
          secret: {secretName: cachewatch-tokens}
        - name: state
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: cachewatch
  namespace: cachewatch
spec:
  selector:
    app.kubernetes.io/name: cachewatch
  ports:
    - name: http
      port: 9470
      targetPort: http
