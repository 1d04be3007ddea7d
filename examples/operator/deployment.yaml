# Two replicas: one holds the Lease, and the other stands by with a warm cache.
apiVersion: apps/v1
kind: Deployment
metadata: {name: websites, namespace: websites}
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: websites}
  template:
    metadata:
      labels: {app.kubernetes.io/name: websites}
    spec:
      serviceAccountName: websites
      terminationGracePeriodSeconds: 45  # Passes under way get 30, and then the Lease is released.
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: operator
          image: websites:0.1.0  # Put your registry in front.
          args:
            - serve
            - /etc/cachewatch/cachewatch.toml
            - --listen=0.0.0.0:9470
            - --token-file=/etc/cachewatch-tokens/tokens
            - --state-dir=/var/lib/cachewatch
          ports: [{name: http, containerPort: 9470}]
          livenessProbe:
            httpGet: {path: /livez, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
          resources:
            requests: {cpu: 50m, memory: 128Mi}
            limits: {memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tokens, mountPath: /etc/cachewatch-tokens, readOnly: true}
            - {name: state, mountPath: /var/lib/cachewatch}
      volumes:
        - {name: tokens, secret: {secretName: tokens}}
        - {name: state, emptyDir: {}}
