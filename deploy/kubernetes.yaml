# An account with the least that whywait needs to follow a cluster. It can only read, and has no right to secrets.
#   kubectl apply -f deploy/kubernetes.yaml
apiVersion: v1
kind: Namespace
metadata:
  name: whywait
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: whywait
  namespace: whywait
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: whywait
rules:
  - apiGroups: [""]
    resources: [events, namespaces, nodes, persistentvolumeclaims, persistentvolumes, pods, resourcequotas]
    verbs: [list, watch]
  - apiGroups: [apps]
    resources: [daemonsets, deployments, replicasets, statefulsets]
    verbs: [list, watch]
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [list, watch]
  - apiGroups: [storage.k8s.io]
    resources: [storageclasses]
    verbs: [list, watch]
  # Without this, failures are kept without their logs.
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
  # `whywait check` reads these three, to give a manifest the defaults that admission would.
  - apiGroups: [""]
    resources: [limitranges]
    verbs: [list]
  - apiGroups: [node.k8s.io]
    resources: [runtimeclasses]
    verbs: [list]
  - apiGroups: [scheduling.k8s.io]
    resources: [priorityclasses]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: whywait
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: whywait
subjects:
  - kind: ServiceAccount
    name: whywait
    namespace: whywait
