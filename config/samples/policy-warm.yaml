# Keeps a training image on the GPU nodes, and keeps pods off a new one until the image is there. The nodes must start
# with the taint, and the chart needs startupTaint.enabled=true.
apiVersion: stowage.dev/v1alpha1
kind: NodeImagePolicy
metadata:
  name: gpu
spec:
  nodeSelector: {pool: gpu}
  pull: [ghcr.io/acme/trainer:2.4]
  pin: true # The kubelet does not collect it when the disk fills.
  keep: ["ghcr.io/acme/base:*"]
  startupTaint: stowage.dev/warming
  startupTimeout: 10m
