# The SSH gateway: see docs/gateway.md. OpenTofu and the sandbox both fill in and apply this file.
# Each also makes the Secret with the host key. The namespace and the rights are in rbac.yaml.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gateway
  namespace: gpuslice-gateway
spec:
  replicas: 2
  selector:
    matchLabels: { app: gpuslice-gateway }
  strategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  template:
    metadata:
      labels: { app: gpuslice-gateway }
      annotations:
        # A new key needs new pods.
        gpuslice/host-key: "${host_key}"
    spec:
      serviceAccountName: gateway
      # The boxes depend on it as they do on DNS.
      priorityClassName: system-cluster-critical
      # A replaced pod keeps its logins for up to a day, and stops when the last one ends.
      terminationGracePeriodSeconds: 86400
      enableServiceLinks: false
      nodeSelector: { gpuslice/gateway: "true" }
      tolerations:
        - { key: gpuslice/gateway, operator: Exists, effect: NoSchedule }
      # One replica on each node. A rollout's new pod may start beside an old one.
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          minDomains: 2
          whenUnsatisfiable: DoNotSchedule
          labelSelector:
            matchLabels: { app: gpuslice-gateway }
          matchLabelKeys: [pod-template-hash]
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: gateway
          image: "${image}"
          args:
            - --listen=0.0.0.0:2222
            - --health-port=2223
            - --host-key=/etc/gateway/host_key
            - --namespace=${namespace}
          readinessProbe:
            tcpSocket: { port: 2223 }
            periodSeconds: 2
          resources:
            requests: { cpu: 100m, memory: 128Mi }
            limits: { memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: host-key, mountPath: /etc/gateway, readOnly: true }
      volumes:
        - name: host-key
          secret: { secretName: host-key }
---
# The load balancer's targets are these ports of the gateway's nodes. Kubernetes gives NodePorts
# this low to nobody who does not ask for them.
apiVersion: v1
kind: Service
metadata:
  name: gateway
  namespace: gpuslice-gateway
spec:
  type: NodePort
  # The gateway then sees each user's own address, for its limits and its log.
  externalTrafficPolicy: Local
  selector: { app: gpuslice-gateway }
  ports:
    - { name: ssh, port: 2222, nodePort: 30022 }
    - { name: health, port: 2223, nodePort: 30023 }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: gateway
  namespace: gpuslice-gateway
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: gpuslice-gateway }
