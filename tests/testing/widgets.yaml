apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: widgets.contract.example.com
spec:
  group: contract.example.com
  scope: Namespaced
  names: {plural: widgets, kind: Widget, shortNames: [cwdg]}
  versions:
    - name: v1
      served: true
      storage: true
      selectableFields: [{jsonPath: .spec.colour}]
      subresources:
        status: {}
        scale: {specReplicasPath: .spec.size, statusReplicasPath: .status.size}
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              required: [colour]
              x-kubernetes-validations:
                - {rule: "self.colour != 'green' || self.size < 5", message: a green one is small}
                - {rule: "self.size != 7 || self.code.startsWith('s')"}
              properties:
                serial: {type: string, x-kubernetes-validations: [{rule: self == oldSelf}]}
                colour: {type: string, enum: [red, green, blue]}
                size: {type: integer, minimum: 0, maximum: 9, default: 1}
                code: {type: string, pattern: "^[a-z]+$"}
                since: {type: string, format: date-time}
                note: {type: string, nullable: true}
                port: {x-kubernetes-int-or-string: true}
                free: {type: object, x-kubernetes-preserve-unknown-fields: true}
                whole: {type: object, additionalProperties: {type: string}, x-kubernetes-map-type: atomic}
                args: {type: array, items: {type: string}}
                tags: {type: array, items: {type: string}, x-kubernetes-list-type: set}
                parts:
                  type: array
                  x-kubernetes-list-type: map
                  maxItems: 9
                  x-kubernetes-list-map-keys: [name]
                  items:
                    type: object
                    required: [name]
                    properties:
                      name: {type: string}
                      weight: {type: integer, default: 5}
                      label: {type: string, maxLength: 9, x-kubernetes-validations: [{rule: self == oldSelf}]}
            status:
              type: object
              x-kubernetes-preserve-unknown-fields: true
              properties:
                size: {type: integer}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gizmos.contract.example.com
spec:
  group: contract.example.com
  scope: Namespaced
  names: {plural: gizmos, kind: Gizmo}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}
