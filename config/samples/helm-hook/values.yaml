image: ghcr.io/acme/web:1
replicas: 1
prePull:
  enabled: true
  # Required: Stowage's own image, which holds the command line.
  image: ""
