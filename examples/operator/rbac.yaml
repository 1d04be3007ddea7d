apiVersion: v1
kind: Namespace
metadata: {name: websites}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: websites, namespace: websites}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: websites}
rules:
  - {apiGroups: [example.com], resources: [websites], verbs: [get, list, watch, patch]}
  - {apiGroups: [example.com], resources: [websites/status], verbs: [patch]}
  # Some clusters ask for this of whoever names an owner.
  - {apiGroups: [example.com], resources: [websites/finalizers], verbs: [update]}
  - {apiGroups: [apps], resources: [deployments], verbs: [get, list, watch, create, patch]}
  - {apiGroups: [""], resources: [configmaps], verbs: [get, list, watch, create, patch, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: websites}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: websites}
subjects: [{kind: ServiceAccount, name: websites, namespace: websites}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: election, namespace: websites}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [websites], verbs: [get, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: election, namespace: websites}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: election}
subjects: [{kind: ServiceAccount, name: websites, namespace: websites}]
