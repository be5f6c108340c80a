# shellcheck shell=bash
# The kind driver, for machines with Docker. The control plane is a node too, so it counts as one of NODES.

# shellcheck disable=SC2034 # read by the files that every driver shares
{
  declare -r REGISTRY=public.test PUSH_OPEN=127.0.0.1:15000 PUSH_PRIVATE=127.0.0.1:15001
  declare -ra PUSH_OPTIONS=(--dest-tls-verify=false) DRIVER_PACKAGES=()
}

check_host() { :; }
driver_tools() { :; }
nodes_have_own_disks() { false; }
inside() { "$@"; }
on_node() { docker exec -i "$@"; }

up() {
  local -i count=${1:-3} i
  { has kind && docker info >/dev/null 2>&1; } ||
    die "install kind and start Docker, or set CLUSTER_CONTEXT"
  install_tools
  down
  mkdir -p "$DIR/log"
  mirrors "$DIR/hosts" "$NAME-open:5000" "$NAME-private:5000"
  kubelet_credentials >"$DIR/config.json"
  write_htpasswd "$DIR/htpasswd"
  local mounts="extraMounts: [{hostPath: $DIR/hosts, containerPath: /etc/containerd/certs.d},
    {hostPath: $DIR/config.json, containerPath: /var/lib/kubelet/config.json}]"
  {
    printf 'kind: Cluster\napiVersion: kind.x-k8s.io/v1alpha4\nnodes:\n- {role: control-plane, %s}\n' "$mounts"
    for ((i = 1; i < count; i++)); do printf -- '- {role: worker, %s}\n' "$mounts"; done
  } >"$DIR/kind.yaml"
  kind create cluster --name "$NAME" --config "$DIR/kind.yaml" --kubeconfig "$KUBECONFIG"
  docker run -d --name "$NAME-open" --network kind -p "$PUSH_OPEN:5000" registry:2
  docker run -d --name "$NAME-private" --network kind -p "$PUSH_PRIVATE:5000" -v "$DIR/htpasswd:/htpasswd:ro" \
    -e REGISTRY_AUTH_HTPASSWD_REALM=test -e REGISTRY_AUTH_HTPASSWD_PATH=/htpasswd registry:2
  kubectl taint nodes --all node-role.kubernetes.io/control-plane- || true
  kubectl wait nodes --all --for=condition=Ready --timeout=180s
}

down() {
  [ -f "$DIR/kind.yaml" ] || return 0
  docker rm -f "$NAME-open" "$NAME-private" >/dev/null 2>&1 || true
  kind delete cluster --name "$NAME" --kubeconfig "$KUBECONFIG"
  rm -rf "$DIR"
}
