apiVersion: v2
name: manifests
description: Applies the objects that it is given. Unlike kubernetes_manifest, it can be planned before the cluster exists.
version: 1.0.0
