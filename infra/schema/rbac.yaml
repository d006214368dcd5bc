# What the functions and the gateway may do in Kubernetes, and who may reach a box. OpenTofu and the
# sandbox both apply this file. A function's identity is in the group gpuslice:<function>; people
# who run the gpuslice command are in gpuslice:operator. OpenTofu swaps the namespaces gpu-dev and
# gpu-operator for the configured ones.
apiVersion: v1
kind: Namespace
metadata:
  name: gpu-dev
---
apiVersion: v1
kind: Namespace
metadata:
  name: gpu-operator
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpu-dev-pod-sa
  namespace: gpu-dev
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuslice-read-fleet
rules:
  - apiGroups: [""]
    resources: [nodes, pods]
    verbs: [list]
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices, resourceclaims]
    verbs: [list]
  - apiGroups: [storage.k8s.io]
    resources: [csinodes]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpuslice-read-fleet
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpuslice-read-fleet }
subjects:
  - { apiGroup: rbac.authorization.k8s.io, kind: Group, name: "gpuslice:availability-updater" }
  - { apiGroup: rbac.authorization.k8s.io, kind: Group, name: "gpuslice:reservation-processor" }
  - { apiGroup: rbac.authorization.k8s.io, kind: Group, name: "gpuslice:reservation-expiry" }
  - { apiGroup: rbac.authorization.k8s.io, kind: Group, name: "gpuslice:mig-reconciler" }
  - { apiGroup: rbac.authorization.k8s.io, kind: Group, name: "gpuslice:operator" }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gpuslice-run-boxes
  namespace: gpu-dev
rules:
  - apiGroups: [""]
    resources: [pods, services]
    verbs: [get, create, patch, delete]
  - apiGroups: [""]
    resources: [pods]
    verbs: [watch]
  - apiGroups: [""]
    resources: [events, services]
    verbs: [list]
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get, create, patch]
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get, list, create, delete]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [get, list, create]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [get, create]
  - apiGroups: [snapshot.storage.k8s.io]
    resources: [volumesnapshots]
    verbs: [get, list, create, patch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: gpuslice-run-boxes
  namespace: gpu-dev
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: gpuslice-run-boxes }
subjects:
  - { apiGroup: rbac.authorization.k8s.io, kind: Group, name: "gpuslice:reservation-processor" }
  - { apiGroup: rbac.authorization.k8s.io, kind: Group, name: "gpuslice:reservation-expiry" }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuslice-watch-boxes
rules:
  # Whether a box's node is still there, and whether its volume has come off it.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get]
  - apiGroups: [storage.k8s.io]
    resources: [volumeattachments]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpuslice-watch-boxes
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpuslice-watch-boxes }
subjects:
  - { apiGroup: rbac.authorization.k8s.io, kind: Group, name: "gpuslice:reservation-processor" }
  - { apiGroup: rbac.authorization.k8s.io, kind: Group, name: "gpuslice:reservation-expiry" }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuslice-fence-nodes
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpuslice-fence-nodes
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpuslice-fence-nodes }
subjects:
  - { apiGroup: rbac.authorization.k8s.io, kind: Group, name: "gpuslice:reservation-expiry" }
  - { apiGroup: rbac.authorization.k8s.io, kind: Group, name: "gpuslice:mig-reconciler" }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gpuslice-write-layouts
  namespace: gpu-operator
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [gpuslice-mig-config]
    verbs: [get, patch]
  # Kubernetes cannot limit a create to one name.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: gpuslice-write-layouts
  namespace: gpu-operator
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: gpuslice-write-layouts }
subjects:
  - { apiGroup: rbac.authorization.k8s.io, kind: Group, name: "gpuslice:mig-reconciler" }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuslice-diagnose
rules:
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [list]
  - apiGroups: [apps]
    resources: [daemonsets]
    verbs: [list]
  - apiGroups: [storage.k8s.io]
    resources: [storageclasses]
    verbs: [get]
  - apiGroups: [snapshot.storage.k8s.io]
    resources: [volumesnapshotclasses]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpuslice-diagnose
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpuslice-diagnose }
subjects:
  - { apiGroup: rbac.authorization.k8s.io, kind: Group, name: "gpuslice:operator" }
---
# The gateway has a namespace of its own, since the functions can read the boxes' Secrets.
apiVersion: v1
kind: Namespace
metadata:
  name: gpuslice-gateway
  labels: { pod-security.kubernetes.io/enforce: restricted }
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gateway
  namespace: gpuslice-gateway
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gpuslice-find-boxes
  namespace: gpu-dev
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list]
  - apiGroups: [""]
    resources: [services]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: gpuslice-find-boxes
  namespace: gpu-dev
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: gpuslice-find-boxes }
subjects:
  - { kind: ServiceAccount, name: gateway, namespace: gpuslice-gateway }
---
# Only SSH comes in, and nothing goes out to the instance metadata service. SSH is open to the whole
# cluster, since any pod could reach it through the gateway anyway. There is one policy for all
# boxes because EKS's agent treats every gpu-dev-<id8> pod as one identity.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: gpu-dev-boxes
  namespace: gpu-dev
spec:
  podSelector:
    matchLabels: { app: gpu-dev-pod }
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{ protocol: TCP, port: 22 }]
  egress:
    - to:
        # No IPv6 block: on an IPv4 cluster, EKS's agent cannot load one that has an exception.
        - ipBlock: { cidr: 0.0.0.0/0, except: [169.254.169.254/32] }
        # Some engines match pods only by selector.
        - namespaceSelector:
            matchLabels: { kubernetes.io/metadata.name: kube-system }
          podSelector:
            matchLabels: { k8s-app: kube-dns }
