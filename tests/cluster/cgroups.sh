# shellcheck shell=bash
# The cgroups of the local driver's nodes. Each kubelet sees a cgroup of its own as the root.
#
# On cgroup v2 a cgroup holds either processes or children with controllers, never both. So a node has these:
#   NAME-nodeN/supervisor   the process that waits for the node, outside its namespaces
#   NAME-nodeN/node/init    the kubelet and containerd
#   NAME-nodeN/node/...     the pods
# systemd makes and removes the first level, as a delegated scope. Without systemd, this file does.

declare -r CGROUPS=/sys/fs/cgroup
declare -ra NEEDED_CONTROLLERS=(cpu cpuset memory pids)
declare -ra IN_SCOPE=(systemd-run --quiet --collect --scope --property=Delegate=yes)

is_cgroup_v2() { [ -f "$CGROUPS/cgroup.controllers" ]; }
has_systemd() { [ -d /run/systemd/system ]; }

# The directories of this process's own cgroups, one for each mounted hierarchy.
own_cgroups() {
  local controllers path
  while IFS=: read -r _ controllers path; do
    controllers=${controllers#name=}
    if is_cgroup_v2; then [ -n "$controllers" ] || echo "$CGROUPS${path%/}"
    elif [[ -n $controllers && -d $CGROUPS/$controllers ]]; then echo "$CGROUPS/$controllers${path%/}"; fi
  done </proc/self/cgroup
}

join_cgroup() { mkdir -p "$1"; echo 0 >"$1/cgroup.procs"; }

# delegate_controllers FOLDER: passes all of a cgroup's controllers on to its children.
delegate_controllers() { sed -E 's/[^ ]+/+&/g' "$1/cgroup.controllers" >"$1/cgroup.subtree_control"; }

# Without systemd, nothing may have turned the controllers on. Those that this turns on are noted for `restore_cgroups`.
prepare_cgroups() {
  local controller
  is_cgroup_v2 || return 0
  if has_systemd; then "${IN_SCOPE[@]}" "$SELF" role_check_scope; return; fi
  for controller in "${NEEDED_CONTROLLERS[@]}"; do
    if grep -qw "$controller" "$CGROUPS/cgroup.subtree_control"; then continue; fi
    echo "+$controller" >"$CGROUPS/cgroup.subtree_control" ||
      die "cannot use the cgroup controller $controller: run this on a host or a virtual machine, not in a container"
    echo "$controller" >>"$DIR/controllers"
  done
}

# Without one of the controllers a node becomes Ready, and then starts no pod.
role_check_scope() {
  local controller
  for controller in "${NEEDED_CONTROLLERS[@]}"; do
    grep -qw "$controller" "$(own_cgroups)/cgroup.controllers" ||
      die "systemd does not delegate the cgroup controller $controller: run this on a host or a virtual machine whose kernel has it on"
  done
}

restore_cgroups() {
  local controller
  [ -f "$DIR/controllers" ] || return 0
  # The kernel refuses while another cluster uses the controller.
  while read -r controller; do echo "-$controller" >"$CGROUPS/cgroup.subtree_control" || true; done <"$DIR/controllers"
} 2>/dev/null

# role_supervisor NODE COMMAND...: runs the command in the node's `supervisor` cgroup.
role_supervisor() {
  local node=$1; shift
  if ! is_cgroup_v2; then exec "$@"; fi
  if has_systemd; then
    exec "${IN_SCOPE[@]}" --unit="$NAME-$node" "$SELF" role_scope "$@"
  fi
  echo "$CGROUPS/$NAME-$node" >"$DIR/cgroups-$node"
  join_cgroup "$CGROUPS/$NAME-$node"
  role_scope "$@"
}

role_scope() {
  local scope; scope=$(own_cgroups)
  join_cgroup "$scope/supervisor"
  delegate_controllers "$scope"
  exec "$@"
}

# enter_node_cgroups NODE: moves this process to what will be the root of the node's cgroup namespace.
enter_node_cgroups() {
  local parent child file
  if is_cgroup_v2; then join_cgroup "$(dirname "$(own_cgroups)")/node"; return; fi
  for parent in $(own_cgroups); do
    child=$parent/$NAME-$1; mkdir -p "$child"; echo "$child" >>"$DIR/cgroups-$1"
    [ ! -f "$parent/cpuset.cpus" ] || for file in cpuset.cpus cpuset.mems; do cat "$parent/$file" >"$child/$file"; done
    join_cgroup "$child"
  done
}

# Inside the node's namespaces: mounts /sys anew, so that it shows the node's own network and cgroups.
mount_node_cgroups() {
  local hierarchies hierarchy
  if is_cgroup_v2; then
    mount -t sysfs sysfs /sys && mount -t cgroup2 cgroup2 "$CGROUPS"
    join_cgroup "$CGROUPS/init"
    delegate_controllers "$CGROUPS"
    return
  fi
  hierarchies=$(find "$CGROUPS" -mindepth 1 -maxdepth 1 ! -name unified -printf '%f\n')
  mount -t sysfs sysfs /sys && mount -t tmpfs tmpfs "$CGROUPS"
  for hierarchy in $hierarchies; do
    mkdir "$CGROUPS/$hierarchy"
    mount -t cgroup -o "${hierarchy/#systemd/none,name=systemd}" cgroup "$CGROUPS/$hierarchy"
  done
}

# remove_node_cgroups NODE, once its processes have ended.
remove_node_cgroups() {
  if is_cgroup_v2 && has_systemd; then systemctl --quiet stop "$NAME-$1.scope" || true; fi
  [ ! -f "$DIR/cgroups-$1" ] || xargs -I{} find {} -depth -type d -delete <"$DIR/cgroups-$1" || true
  rm -f "$DIR/cgroups-$1"
} 2>/dev/null
