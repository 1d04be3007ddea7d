# The rights for a leader election on a Lease. In the config:
#   [leader_election]
#   name = "my-operator"
#   source = "cluster"
# Put your own name, namespace and service account below.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: my-operator-election
  namespace: cachewatch
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]  # RBAC can't limit this verb to a name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [my-operator]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: my-operator-election
  namespace: cachewatch
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: my-operator-election
subjects:
  - kind: ServiceAccount
    name: cachewatch
    namespace: cachewatch
