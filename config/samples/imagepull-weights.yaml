# Model weights as an image of their own, pulled ahead and mounted read-only.
# It needs the ImageVolume feature gate, and containerd 2.1 or later.
apiVersion: stowage.dev/v1alpha1
kind: ImagePull
metadata:
  name: weights
spec:
  images: [ghcr.io/acme/weights:1, ghcr.io/acme/server:1]
  nodeSelector: {pool: gpu}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: server
spec:
  replicas: 0 # Scale it up after `stowage wait imagepull/weights`.
  selector:
    matchLabels: {app: server}
  template:
    metadata:
      labels: {app: server}
    spec:
      nodeSelector: {pool: gpu}
      containers:
        - name: server
          image: ghcr.io/acme/server:1
          volumeMounts:
            - {name: weights, mountPath: /models}
      volumes:
        - name: weights
          image: {reference: ghcr.io/acme/weights:1, pullPolicy: IfNotPresent}
