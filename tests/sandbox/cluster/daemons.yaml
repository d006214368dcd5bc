# The owners of the daemon pods that fleet.py puts on nodes.
apiVersion: apps/v1
kind: DaemonSet
metadata: { name: aws-node, namespace: kube-system }
spec:
  selector: { matchLabels: { app: aws-node } }
  template:
    metadata: { labels: { app: aws-node } }
    spec:
      containers:
        - name: main
          image: example.invalid/aws-node
          resources: { limits: { cpu: 180m, memory: 376Mi } }
---
apiVersion: apps/v1
kind: DaemonSet
metadata: { name: dcgm-exporter, namespace: gpu-operator }
spec:
  selector: { matchLabels: { app: dcgm-exporter } }
  template:
    metadata: { labels: { app: dcgm-exporter } }
    spec:
      nodeSelector: { nvidia.com/gpu.present: "true" }
      containers:
        - name: main
          image: example.invalid/dcgm-exporter
          resources: { limits: { cpu: 500m, memory: 1Gi } }
