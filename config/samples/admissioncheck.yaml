# Holds a workload until its images are on its nodes. Add `images` to a ClusterQueue's admission checks to use it.
apiVersion: stowage.dev/v1alpha1
kind: ImageCheckConfig
metadata:
  name: images
spec:
  warmNodes: 8
  warmAhead: 1
  timeout: 15m
---
# From Kueue 0.15, write v1beta2, or you get a warning that v1beta1 is deprecated.
apiVersion: kueue.x-k8s.io/v1beta1
kind: AdmissionCheck
metadata:
  name: images
spec:
  controllerName: stowage.dev/images
  parameters: {apiGroup: stowage.dev, kind: ImageCheckConfig, name: images}
