# shellcheck shell=bash
# A node of the local driver: a kubelet and a containerd in namespaces of their own. Only node1 pulls one image at a
# time, so that a test can stall a pull on the others without stalling every test.

role_node() {
  enter_node_cgroups "node$1"
  exec unshare --cgroup "$SELF" role_node_inner "$1"
}

nodes_have_own_disks() { [ "${CLUSTER_NODE_DISK:-}" != host ]; }

# mount_disk FILE: gives the node the storage that CLUSTER_NODE_DISK asks for. The kernel frees a loop device when the
# node's mount namespace ends.
mount_disk() {
  case ${CLUSTER_NODE_DISK:-} in
    '')
      # An image filesystem of its own, in a sparse file that shrinks again. Nothing on it has to survive a power cut.
      truncate -s 20G "$1"; mkfs.ext4 -q -m 0 -O ^has_journal -E lazy_itable_init=1,nodiscard "$1"
      mkdir -p /var/lib/containerd; mount -o loop,discard,nobarrier,noinit_itable "$1" /var/lib/containerd ;;
    host) ;;
    memory) mount -t tmpfs tmpfs /var/lib ;;
    *) truncate -s "$CLUSTER_NODE_DISK" "$1"; mkfs.ext4 -q "$1"; mount -o loop "$1" /var/lib ;;
  esac
}

# A node with a disk of a given size keeps the kubelet's default thresholds. The others' kubelets see the host's disk or
# memory, so they neither evict pods nor collect images.
disk_thresholds() {
  [[ ${CLUSTER_NODE_DISK:-} =~ ^(|host|memory)$ ]] || return 0
  echo 'imageGCHighThresholdPercent: 100'
  echo 'evictionHard: {nodefs.available: 0%, imagefs.available: 0%, nodefs.inodesFree: 0%}'
}

# Refuses a setting here, since a kubelet that does not start shows only as a timeout.
check_node_settings() {
  case ${CLUSTER_NODE_CREDENTIAL_CHECK:-false} in
    false) ;;
    true) [[ $CLUSTER_KUBERNETES != 1.3[02] ]] || die "CLUSTER_NODE_CREDENTIAL_CHECK needs Kubernetes 1.33 or later" ;;
    *) die "CLUSTER_NODE_CREDENTIAL_CHECK must be true or false" ;;
  esac
}

# Prints the cluster's feature gates and this node's own, with commas between them.
kubelet_feature_gates() {
  {
    feature_gates ': '
    [ "${CLUSTER_NODE_CREDENTIAL_CHECK:-}" != true ] || echo 'KubeletEnsureSecretPulledImages: true'
  } | paste -sd,
}

# containerd_config FOLDER: prints the configuration of the node whose files are there, in its containerd's own format.
containerd_config() {
  local sandbox=registry.k8s.io/pause:3.10 cni=$TOOLS/debian/usr/lib/cni
  if [[ $CLUSTER_CONTAINERD != 1.* ]]; then
    cat <<E
version = 3
[plugins."io.containerd.cri.v1.images"]
pinned_images = { sandbox = "$sandbox" }
registry = { config_path = "$1/hosts" }
image_pull_progress_timeout = "${CLUSTER_NODE_PULL_PATIENCE:-5m}"
discard_unpacked_layers = $CLUSTER_DISCARD_LAYERS
[plugins."io.containerd.cri.v1.runtime"]
cni = { bin_dirs = ["$cni"], conf_dir = "$1/cni" }
E
  else
    cat <<E
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "$sandbox"
registry = { config_path = "$1/hosts" }
image_pull_progress_timeout = "${CLUSTER_NODE_PULL_PATIENCE:-5m}"
containerd = { discard_unpacked_layers = $CLUSTER_DISCARD_LAYERS }
cni = { bin_dir = "$cni", conf_dir = "$1/cni" }
E
  fi
  cat <<E
restrict_oom_score_adj = true
disable_hugetlb_controller = true
disable_apparmor = true
[plugins."io.containerd.internal.v1.opt"]
path = "/var/lib/containerd-opt"
E
}

role_node_inner() {
  local i=$1 node=node$1 root=$DIR/node$1 h setting resolver
  hostname "$node"
  mount_node_cgroups
  mkdir -p "$root"/{lib,log,cni,sysctl}
  ln -s "$CONTAINERD_PROGRAMS" "$root/bin"
  mount -t tmpfs tmpfs /run; mount --bind "$root/lib" /var/lib; mount --bind "$root/log" /var/log
  mount_disk "$root/disk"
  # The kubelet rewrites these host-wide settings; give it private copies.
  for setting in vm/overcommit_memory vm/panic_on_oom kernel/panic kernel/panic_on_oops kernel/keys/root_maxkeys kernel/keys/root_maxbytes; do
    cat "/proc/sys/$setting" >"$root/sysctl/${setting//\//.}"; mount --bind "$root/sysctl/${setting//\//.}" "/proc/sys/$setting"
  done
  mount --make-rshared /
  mirrors "$root/hosts" "$PUSH_OPEN" "$PUSH_PRIVATE"
  for h in {0..7}; do mirror "$root/hosts" "gate$h.test" "$CP_IP:501$h"; done
  for h in {0..5}; do
    mirror "$root/hosts" "slow$h.test" "$CP_IP:502$h"; mirror "$root/hosts" "slow-cloud$h.test" "$CP_IP:502$h"
  done
  mirror_with_upstream "$root/hosts" mirrored.test "$CP_IP:5016" "$PUSH_PRIVATE"
  mirror_with_upstream "$root/hosts" dead-mirror.test "$CP_IP:5017" "$PUSH_PRIVATE"
  mkdir -p /var/lib/kubelet
  [ "${CLUSTER_NODE_CREDENTIALS:-}" = none ] || kubelet_credentials >/var/lib/kubelet/config.json
  # With systemd-resolved, this is a link into /run, which is empty here.
  resolver=$(readlink -m /etc/resolv.conf)
  [ -e "$resolver" ] || install -D /dev/null "$resolver"
  echo "nameserver 127.0.0.1" >"$root/resolv.conf"; mount --bind "$root/resolv.conf" "$resolver"
  cat >"$root/cni/10-pods.conflist" <<E
{"cniVersion":"1.0.0","name":"pods","plugins":[{"type":"ptp",
 "ipam":{"type":"host-local","subnet":"10.89.$i.0/24","routes":[{"dst":"0.0.0.0/0"}]}}]}
E
  containerd_config "$root" >"$root/containerd.toml"
  # containerd drops a setting in silence if it stands in the wrong table.
  containerd --config "$root/containerd.toml" config dump >"$root/containerd-dump.toml"
  grep -q "discard_unpacked_layers = $CLUSTER_DISCARD_LAYERS" "$root/containerd-dump.toml" ||
    die "containerd $CLUSTER_CONTAINERD ignores discard_unpacked_layers"
  cat >"$root/kubelet.yaml" <<E
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {x509: {clientCAFile: $DIR/ca.crt}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
cgroupDriver: cgroupfs
failSwapOn: false
volumePluginDir: $root/volume-plugins
resolvConf: ""
oomScoreAdj: 0
maxPods: ${CLUSTER_NODE_PODS:-110}
serializeImagePulls: ${CLUSTER_SERIAL_PULLS:-$([ "$i" = 1 ] && echo true || echo false)}
evictionPressureTransitionPeriod: 5s
featureGates: {$(kubelet_feature_gates)}
imageMinimumGCAge: ${CLUSTER_NODE_IMAGE_AGE:-2m}
$(disk_thresholds)
E
  supervise "$node-containerd" containerd --config "$root/containerd.toml" &
  wait_for containerd test -S /run/containerd/containerd.sock
  kubelet --config "$root/kubelet.yaml" --kubeconfig "$KUBECONFIG" --node-ip "10.88.0.$((10 + i))" \
    --hostname-override "${CLUSTER_NODE_NAME:-$node}" --node-labels "kubernetes.io/hostname=$node" \
    ${CLUSTER_NODE_TAINT:+--register-with-taints "$CLUSTER_NODE_TAINT"} >"$DIR/log/$node-kubelet.log" 2>&1 &
  wait
}

start_node() {
  local i=$1 ns=$NAME-node$1 address=10.88.0.$((10 + $1))
  ip netns add "$ns"
  ip -n "$NAME-cp" link add "node$i" type veth peer name eth0 netns "$ns"
  ip -n "$NAME-cp" link set "node$i" master lan up
  ip -n "$ns" addr add "$address/24" dev eth0
  ip -n "$ns" link set eth0 up; ip -n "$ns" link set lo up
  ip -n "$ns" route add default via "$CP_IP"
  ip netns exec "$ns" sysctl -qw net.ipv4.ip_forward=1
  ip -n "$NAME-cp" route add "10.89.$i.0/24" via "$address"
  spawn "$ns" "node$i" role_node "$i"
}

# add_node N: starts nodeN. docs/testing.md lists the variables that set it up.
add_node() {
  check_node_settings
  # Tests call this from inside the cluster's network, where nothing can be downloaded.
  [[ -x $KUBERNETES_TOOLS/bin/kubelet && -x $CONTAINERD_PROGRAMS/containerd ]] ||
    die "first run: CLUSTER_KUBERNETES=$CLUSTER_KUBERNETES CLUSTER_CONTAINERD=$CLUSTER_CONTAINERD make tools"
  start_node "$1"
  wait_for "node$1" node_ready "$1"
}

node_ready() { inside kubectl get node "${CLUSTER_NODE_NAME:-node$1}" --no-headers | grep -qw Ready; }

# remove_node N: pulls the plug, and deletes the Node.
remove_node() {
  stop_node "node$1"
  ip -n "$NAME-cp" route delete "10.89.$1.0/24" 2>/dev/null || true
  ip -n "$NAME-cp" link delete "node$1" 2>/dev/null || true
  inside kubectl delete node "node$1" --ignore-not-found
}

stop_node() {
  stop "$1"
  ip netns delete "$NAME-$1" 2>/dev/null || true
  remove_node_cgroups "$1"
  rm -rf "${DIR:?}/$1"
}

# on_node NODE COMMAND..., such as: on_node node1 ctr -n k8s.io images ls
on_node() {
  local node=$1 init; shift
  init=$(pgrep -P "$(cat "$DIR/pid/$node")")
  # The node's own ctr comes first, since nodes may differ in their containerd.
  PATH=$DIR/$node/bin:$PATH CONTAINERD_SUPPRESS_DEPRECATION_WARNINGS=1 nsenter --target "$init" --all "$@"
}
