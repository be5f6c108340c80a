# Each night, and when a disk is over 75% full, brings it down to 60%. It only reports until dryRun is taken out.
# Every image counts as new at the first look, so for 72 hours a nightly clean finds nothing to remove. The clean of a
# full disk does not wait for that.
apiVersion: stowage.dev/v1alpha1
kind: NodeImagePolicy
metadata:
  name: tidy
spec:
  refresh: 30m
  clean:
    schedule: "0 3 * * *"
    timeZone: Europe/Berlin
    whenDiskAbovePercent: 75
    targetDiskPercent: 60
    unusedFor: 72h
    keepNewest: 1
    dryRun: true
