# shellcheck shell=bash
# The context driver, for a cluster that you name in CLUSTER_CONTEXT. The tests remove every unused image from it.

# shellcheck disable=SC2034 # read by the files that every driver shares
{
  declare -r REGISTRY=${CLUSTER_REGISTRY:?set CLUSTER_REGISTRY to a registry that you can push to and the nodes can pull from}
  declare -r PUSH_OPEN=$REGISTRY PUSH_PRIVATE=''
  declare -ra PUSH_OPTIONS=("--dest-tls-verify=${CLUSTER_REGISTRY_TLS:-true}") DRIVER_PACKAGES=()
}

check_host() { :; }
driver_tools() { :; }
nodes_have_own_disks() { false; }
inside() { "$@"; }

on_node() {
  local -a command
  read -ra command <<<"${CLUSTER_NODE_EXEC:?set CLUSTER_NODE_EXEC to a command that takes a node and runs a program on it}"
  "${command[@]}" "$@"
}

up() {
  install_tools
  mkdir -p "$DIR/log"
  (umask 077; KUBECONFIG=$USER_KUBECONFIG kubectl config view --minify --flatten --context "${CLUSTER_CONTEXT:?name a context}" >"$DIR/named.conf")
  if KUBECONFIG=$DIR/named.conf helm status stowage -n stowage-system >/dev/null 2>&1 && [ ! -f "$KUBECONFIG" ]; then
    rm "$DIR/named.conf"; die "Stowage is installed in $CLUSTER_CONTEXT already, and would be replaced"
  fi
  cp -p "$DIR/named.conf" "$KUBECONFIG"
}

# The cluster is not ours, so only the release goes.
down() {
  [ -f "$DIR/named.conf" ] || return 0
  helm uninstall stowage -n stowage-system --ignore-not-found
  rm -rf "$DIR"
}
