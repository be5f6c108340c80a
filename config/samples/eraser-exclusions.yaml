# No job removes these images. The list must be in Stowage's namespace, or in one of eraser.exclusionNamespaces.
apiVersion: v1
kind: ConfigMap
metadata:
  name: base-images
  namespace: stowage-system
  labels:
    eraser.sh/exclude.list: "true"
data:
  excluded.json: |
    {"excluded": ["ghcr.io/acme/base/*", "docker.io/library/postgres:17"]}
