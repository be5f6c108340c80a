# Replaces older versions of a private image on the GPU nodes, ten nodes at a time. A node that cannot pull the new
# version keeps the old ones. The Secret must be in Stowage's namespace:
#   kubectl -n stowage-system create secret docker-registry acme-registry --docker-server=ghcr.io ...
apiVersion: eraser.sh/v1
kind: ImageJob
metadata:
  name: roll-private
spec:
  pull: [ghcr.io/acme/trainer:2.4]
  remove: ["ghcr.io/acme/trainer:*"]
  imagePullSecrets: [{name: acme-registry}]
  nodeSelector: {pool: gpu}
  parallelism: 10
