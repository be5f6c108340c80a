# Lists what is unused on every node, and removes nothing. To remove those images, delete the job, and create it
# again without dryRun.
apiVersion: eraser.sh/v1
kind: ImageJob
metadata:
  name: unused-but-base
spec:
  remove: ["*"]
  keep: ["ghcr.io/acme/base:*"]
  dryRun: true
