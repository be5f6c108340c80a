# Keeps the images of the Deployment `web` on every node that its pods could run on, with its own pull secrets.
# It needs imagePull.enabled=true in Stowage's chart, and the role edit in the namespace.
apiVersion: stowage.dev/v1alpha1
kind: ImagePull
metadata:
  name: web
spec:
  for: {kind: Deployment, name: web}
