# shellcheck shell=bash
# What the scripts that run a cluster share: becoming root for it, and taking it down however they end.

CLUSTER=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/cluster

# run_as_root COMMAND...: replaces this script with the command, run through sudo with the variables of the tests.
run_as_root() {
  local name
  local -a variables=("PATH=$PATH")
  for name in $(compgen -e | grep -E '^(CLUSTER_|TEST_|KUEUE_)|^(REAL_KUEUE|SLOW_TESTS|ROUNDS|UPDATE|FRESH)$'); do
    variables+=("$name=${!name}")
  done
  exec sudo -- env "${variables[@]}" "$@"
}

# become_root ARGUMENT...: starts this script again as root, if its cluster needs that. Everything is built and
# installed before, as the user. One sudo covers the whole run, so no password is asked for when it is time to clean up.
become_root() {
  [[ $EUID != 0 && $("$CLUSTER" tool printenv CLUSTER_DRIVER) == local ]] || return 0
  "$CLUSTER" tools
  CLUSTER_TOOLS=$("$CLUSTER" tool printenv CLUSTER_TOOLS)
  export CLUSTER_TOOLS
  echo "The cluster needs root, for its namespaces, cgroups and mounts." >&2
  run_as_root "$SCRIPT" "$@"
}

# clean_up: takes the cluster down, and gives the user what root has written in the checkout.
clean_up() {
  # A second Ctrl-C must not leave half a cluster.
  trap '' INT TERM HUP PIPE
  "$CLUSTER" down
  [ -z "${SUDO_UID:-}" ] || chown -hR --from=0 "$SUDO_UID:${SUDO_GID:-}" dist tests/fixtures
}
