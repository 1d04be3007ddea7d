# Merge patches of a sound object or part: those that a server refuses, and those that it takes.
container:
  refused:
    - {name: Upper}
    - {image: ""}
    - {ports: [{containerPort: 0}]}
    - {ports: [{containerPort: 70000}]}
    - {ports: [{containerPort: 80, name: longer-than-fifteen}]}
    - {ports: [{containerPort: 80, name: "80"}]}
    - {ports: [{containerPort: 80, name: a}, {containerPort: 81, name: a}]}
    - {env: [{value: a}]}
    - {env: [{name: a=b}]}
    - {env: [{name: A, value: a, valueFrom: {fieldRef: {fieldPath: metadata.name}}}]}
    - {env: [{name: A, valueFrom: {}}]}
    - {env: [{name: A, valueFrom: {fieldRef: {fieldPath: spec.name}}}]}
    - {env: [{name: A, valueFrom: {secretKeyRef: {name: s}}}]}
    - {env: [{name: A, valueFrom: {secretKeyRef: {key: k}}}]}
    - {env: [{name: A, valueFrom: {configMapKeyRef: {name: S_, key: k}}}]}
    - {envFrom: [{}]}
    - {resources: {requests: {cpu: 2}, limits: {cpu: 500m}}}
    - {resources: {limits: {mem: 1Gi}}}
    - {resources: {limits: {cpu: -1}}}
    - {readinessProbe: {periodSeconds: 5}}
    - {readinessProbe: {httpGet: {port: "80"}}}
    - {readinessProbe: {httpGet: {path: /}}}
    - {readinessProbe: {tcpSocket: {port: 80}, httpGet: {port: 80}}}
    - {livenessProbe: {tcpSocket: {port: 80}, successThreshold: 2}}
    - {lifecycle: {preStop: {}}}
    - {securityContext: {runAsUser: -1}}
    - {securityContext: {seccompProfile: {type: Localhost}}}
    - {volumeMounts: [{name: v}]}
    - {volumeMounts: [{name: absent, mountPath: /a}]}
    - {volumeMounts: [{name: v, mountPath: /a}, {name: v, mountPath: /a}]}
    - {volumeMounts: [{name: v, mountPath: /a, subPath: /etc}]}
    - {volumeMounts: [{name: v, mountPath: /a, subPath: a/../b}]}
  taken:
    - {ports: [{containerPort: 80, name: h2c}, {containerPort: 81}, {containerPort: 82, hostPort: 0}]}
    - {env: [{name: 1 a.b, value: "", valueFrom: {fieldRef: {fieldPath: "metadata.labels['a']"}}}]}
    - {envFrom: [{secretRef: {name: s}, prefix: ""}]}
    - {resources: {requests: {memory: 1G}, limits: {memory: 1Gi, example.com/gpu: 1}}}
    - {livenessProbe: {httpGet: {port: web, httpHeaders: [{name: X-A, value: ""}]}, successThreshold: 0}}
    - {readinessProbe: {grpc: {port: 80}, successThreshold: 2}, lifecycle: {preStop: {sleep: {seconds: 1}}}}
    - {volumeMounts: [{name: v, mountPath: /a, subPath: ..a/b}, {name: v, mountPath: /b}]}
pod:
  refused:
    - {containers: []}
    - {volumes: [{name: a.b}]}
    - {volumes: [{name: a}, {name: a}]}
    - {volumes: [{name: a, emptyDir: {}, secret: {secretName: s}}]}
    - {volumes: [{name: a, secret: {}}]}
    - {volumes: [{name: a, configMap: {}}]}
    - {volumes: [{name: a, configMap: {name: a, defaultMode: 644}}]}
    - {volumes: [{name: a, configMap: {name: a, items: [{key: k, path: /a}]}}]}
    - {volumes: [{name: a, persistentVolumeClaim: {}}]}
    - {volumes: [{name: a, projected: {sources: [{serviceAccountToken: {path: t, expirationSeconds: 60}}]}}]}
    - {initContainers: [{name: i, image: i, readinessProbe: {tcpSocket: {port: 80}}}]}
    - {nodeSelector: {a: not valid}}
    - {serviceAccountName: A}
    - {hostname: a.b}
    - {dnsPolicy: None}
    - {activeDeadlineSeconds: 5}
    - {tolerations: [{key: a, operator: Exists, value: b}]}
    - {tolerations: [{value: b}]}
    - {tolerations: [{key: a, effect: NoSchedule, tolerationSeconds: 5}]}
    - {topologySpreadConstraints: [{maxSkew: 0, topologyKey: a, whenUnsatisfiable: DoNotSchedule}]}
    - {affinity: {podAntiAffinity: {requiredDuringSchedulingIgnoredDuringExecution: [{}]}}}
    - {affinity: {nodeAffinity: {preferredDuringSchedulingIgnoredDuringExecution: [{weight: 0, preference: {}}]}}}
  taken:
    - {volumes: [{name: a, configMap: {name: a, defaultMode: 420}}, {name: b, hostPath: {path: /a}}]}
    - {volumes: [{name: a, downwardAPI: {items: [{path: l, fieldRef: {fieldPath: metadata.labels}}]}}]}
    - {initContainers: [{name: i, image: i, restartPolicy: Always, readinessProbe: {tcpSocket: {port: 80}}}]}
    - {tolerations: [{operator: Exists}, {key: a/b}], nodeSelector: {a: ""}, imagePullSecrets: [{name: a}]}
Deployment:
  refused:
    - {spec: {replicas: -1}}
    - {spec: {minReadySeconds: 600}}
    - {spec: {strategy: {type: Recreate, rollingUpdate: {maxSurge: 1}}}}
    - {spec: {strategy: {rollingUpdate: {maxSurge: 0, maxUnavailable: 0%}}}}
    - {spec: {strategy: {rollingUpdate: {maxSurge: "1"}}}}
    - {spec: {selector: {matchExpressions: [{key: app, operator: Is}]}}}
    - {spec: {selector: {matchExpressions: [{key: app, operator: Exists, values: [a]}]}}}
    - {spec: {template: {metadata: {annotations: {a b: c}}}}}
  taken:
    - {spec: {strategy: {rollingUpdate: {maxSurge: 200%, maxUnavailable: 0}}}}
    - {spec: {strategy: {type: Recreate}}}
  refused later:
    - {spec: {strategy: {type: Recreate}}}
    - {status: {readyReplicas: 1}}
    - {status: {replicas: 1, availableReplicas: 1}}
StatefulSet:
  refused:
    - {spec: {serviceName: a.b}}
    - {spec: {updateStrategy: {type: OnDelete, rollingUpdate: {partition: 1}}}}
    - {spec: {template: {spec: {containers: [{name: c, image: i, volumeMounts: [{name: d, mountPath: /d}]}]}}}}
    - {spec: {volumeClaimTemplates: [{metadata: {name: d}, spec: {}}]}}
  taken:
    - spec:
        serviceName: s
        template: {spec: {containers: [{name: c, image: i, volumeMounts: [{name: d, mountPath: /d}]}]}}
        volumeClaimTemplates:
          - {metadata: {name: d}, spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}}
Job:
  refused:
    - {spec: {backoffLimit: -1}}
    - {spec: {completionMode: Indexed, parallelism: 2}}
  taken:
    - {spec: {completionMode: Indexed}}
  refused later:
    - {spec: {completions: 2}}
    - {spec: {template: {metadata: {annotations: {a: b}}}}}
  taken later:
    - {spec: {parallelism: 2, suspend: true}}
CronJob:
  refused:
    - {spec: {schedule: "* * * *"}}
    - {spec: {schedule: "0 * * * * *"}}
    - {spec: {schedule: "0 24 * * *"}}
    - {spec: {schedule: "0 0 * * 7"}}
    - {spec: {schedule: "TZ=UTC 0 0 * * *"}}
  taken:
    - {spec: {schedule: "*/90 1-5,23 ? jan MON-fri"}}
    - {spec: {schedule: "@daily"}}
Service:
  refused:
    - {spec: {ports: [{port: 80, targetPort: "8080"}]}}
    - {spec: {ports: [{port: 80, name: Web}]}}
    - {spec: {ports: [{port: 80, name: a}, {port: 81}]}}
    - {spec: {ports: [{port: 80, name: a}, {port: 80, name: b}]}}
    - {spec: {ports: [{port: 80, nodePort: 30080}]}}
    - {spec: {type: NodePort, ports: [{port: 80, nodePort: 80}]}}
    - {spec: {type: NodePort, clusterIP: None}}
    - {spec: {type: ExternalName}}
    - {spec: {externalTrafficPolicy: Local}}
    - {spec: {loadBalancerClass: a/b}}
    - {spec: {selector: {app: not valid}}}
  taken:
    - {spec: {ports: [{port: 53, name: a, targetPort: 0}, {port: 53, name: b, protocol: UDP, targetPort: dns}]}}
    - {spec: {type: ExternalName, externalName: example.com., ports: null}}
  taken later:
    - {spec: {type: LoadBalancer}}
    - {spec: {type: NodePort}}
    - {spec: {type: ClusterIP}}
Secret:
  refused:
    - {type: kubernetes.io/tls, stringData: {tls.crt: a}}
    - {type: kubernetes.io/basic-auth}
    - {type: kubernetes.io/dockerconfigjson, stringData: {.dockerconfigjson: a}}
  taken:
    - {type: kubernetes.io/tls, stringData: {tls.crt: "", tls.key: ""}}
ConfigMap:
  refused:
    - {data: {a: b}, binaryData: {a: Yg==}}
PersistentVolumeClaim:
  refused:
    - {spec: {accessModes: null}}
    - {spec: {accessModes: [RWO]}}
    - {spec: {resources: null}}
  taken:
    - {spec: {storageClassName: ""}}
  refused later:
    - {spec: {resources: {requests: {storage: 2Gi}}}}
Ingress:
  refused:
    - {spec: {defaultBackend: null}}
    - {spec: {defaultBackend: {service: {port: {name: web}}}}}
    - {spec: {rules: [{host: "https://example.com"}]}}
    - {spec: {rules: [{host: 10.0.0.1}]}}
    - {spec: {rules: [{http: {paths: [{path: a, pathType: Prefix, backend: {service: {name: s, port: {number: 1}}}}]}}]}}
  taken:
    - {spec: {rules: [{host: "*.example.com"}], tls: [{hosts: [example.com]}]}}
NetworkPolicy:
  refused:
    - {spec: {ingress: [{from: [{}]}]}}
    - {spec: {ingress: [{from: [{ipBlock: {cidr: 10.0.0.1}}]}]}}
  taken:
    - {spec: {ingress: [{from: [{podSelector: {}}, {ipBlock: {cidr: 10.0.0.0/8}}]}]}}
PodDisruptionBudget:
  refused:
    - {spec: {minAvailable: 1, maxUnavailable: 1}}
    - {spec: {minAvailable: 101%}}
Role:
  refused:
    - {rules: [{resources: [pods], verbs: [get]}]}
    - {rules: [{apiGroups: [""], resources: [pods]}]}
    - {rules: [{nonResourceURLs: [/], verbs: [get]}]}
RoleBinding:
  refused:
    - {roleRef: {kind: role}}
    - {subjects: [{kind: Account, name: a}]}
    - {subjects: [{kind: ServiceAccount, name: a, apiGroup: rbac.authorization.k8s.io}]}
  taken:
    - {subjects: [{kind: ServiceAccount, name: a}]}
