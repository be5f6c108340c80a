#!/usr/bin/env bash
# A CI step: replaces a Deployment's image once the nodes have the new one, and changes nothing if they cannot get it.
# It needs the role edit in the namespace of the current context.
# usage: deploy.sh DEPLOYMENT CONTAINER IMAGE
set -euo pipefail
declare -r deployment=$1 container=$2 image=$3

stowage pull "$image" --for "deployment/$deployment" --wait --timeout 20m
kubectl set image "deployment/$deployment" "$container=$image"
kubectl rollout status "deployment/$deployment" --timeout 10m
