# What the store needs in a cluster: kubectl apply -f crds.yaml
#
# Every kind of record is kept in this one resource, so new kinds need no change here.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: records.cachewatch.dev
spec:
  group: cachewatch.dev
  scope: Namespaced
  names: {plural: records, singular: record, kind: Record}
  versions:
    - name: v1
      served: true
      storage: true
      # No status subresource: one write must be able to change a status and its labels together.
      additionalPrinterColumns:
        - {name: Kind, type: string, jsonPath: .record.kind}
        - {name: Record, type: string, jsonPath: .record.name}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: A record of a cachewatch store. Write it only through cachewatch.
          type: object
          required: [record]
          properties:
            record:
              type: object
              required: [kind, name, generation, createdAt]
              properties:
                kind: {type: string}
                name: {type: string}
                generation: {type: integer}
                createdAt: {type: number}
                owners:
                  type: array
                  items:
                    type: object
                    required: [kind, name, uid, controller]
                    properties:
                      kind: {type: string}
                      name: {type: string}
                      uid: {type: string}
                      controller: {type: boolean}
            spec: {type: object, x-kubernetes-preserve-unknown-fields: true}
            status: {type: object, x-kubernetes-preserve-unknown-fields: true}
---
# Bind this to the program's service account with a RoleBinding in the store's namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: cachewatch-store
rules:
  - apiGroups: [cachewatch.dev]
    resources: [records]
    verbs: [get, list, watch, create, update, delete]
