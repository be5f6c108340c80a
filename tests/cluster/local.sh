# shellcheck shell=bash
# The local driver: a real multi-node Kubernetes on one Linux host, without Docker. It needs root.
# Every part runs in namespaces that have no route to the outside.

declare -r CP_IP=10.88.0.1 API_IP=10.96.0.1
declare -ri MIN_MEMORY_MIB=3072 MIN_DISK_GIB=10
# shellcheck disable=SC2034 # read by the files that every driver shares
{
  declare -r REGISTRY=public.test PUSH_OPEN=$CP_IP:5000 PUSH_PRIVATE=$CP_IP:5001
  declare -ra PUSH_OPTIONS=(--dest-tls-verify=false)
  declare -ra DRIVER_PACKAGES=("kubernetes-server=$K8S_VERSION" "kubernetes-node=$K8S_VERSION")
}

# shellcheck source=cgroups.sh
. "$HERE/cgroups.sh"
# shellcheck source=local-node.sh
. "$HERE/local-node.sh"
choose_containerd

# Refuses a host that cannot hold the build and three nodes. CLUSTER_CHECKS=false skips this.
check_host() {
  local -i memory disk
  local folder
  [ "${CLUSTER_CHECKS:-true}" != false ] || return 0
  [ "$EUID" = 0 ] || has sudo || die "sudo is missing: install it as root (apt-get install sudo), or run this as root"
  memory=$(awk '$1 == "MemAvailable:" {print int($2 / 1024)}' /proc/meminfo)
  ((memory >= MIN_MEMORY_MIB)) || die "this needs $MIN_MEMORY_MIB MiB of available memory, and there are $memory"
  for folder in "$(dirname "$DIR")" "$HERE"; do
    disk=$(df --output=avail -BG "$folder" | tail -n 1 | tr -dc 0-9)
    ((disk >= MIN_DISK_GIB)) || die "this needs $MIN_DISK_GIB GiB of free disk in $folder, and there are $disk"
  done
}

driver_tools() {
  debian_programs ip=iproute2 iptables=iptables pgrep=procps modprobe=kmod mkfs.ext4=e2fsprogs
  debian_unpacked runc containernetworking-plugins etcd-server docker-registry
  install_containerds
}

inside() { env -u HTTPS_PROXY -u https_proxy -u HTTP_PROXY -u http_proxy nsenter --net="/run/netns/$NAME-cp" "$@"; }

# Runs a role as PID 1 of new namespaces, so that ending one process ends all that it started.
spawn() {
  local netns=$1 log=$2; shift 2
  local -a supervisor=()
  [ "$1" != role_node ] || supervisor=("$SELF" role_supervisor "$log")
  env -u HTTPS_PROXY -u https_proxy -u HTTP_PROXY -u http_proxy \
    setsid "${supervisor[@]}" nsenter --net="/run/netns/$netns" unshare --mount --pid --uts --ipc --fork --kill-child --mount-proc \
    "$SELF" "$@" </dev/null >"$DIR/log/$log.log" 2>&1 &
  echo $! >"$DIR/pid/$log"
}

# Ends a role, and waits for all that it started. After a crash its process ID may be someone else's.
stop() {
  local pid
  pid=$(cat "$DIR/pid/$1" 2>/dev/null) || return 0
  if grep -qa -- '--kill-child.*role_' "/proc/$pid/cmdline" 2>/dev/null; then
    wait_for "$1 to stop" kill_children "$pid"
  fi
  rm -f "$DIR/pid/$1"
}

# supervise NAME COMMAND...: starts a daemon again whenever it ends.
supervise() {
  local name=$1; shift
  while :; do
    "$@" >>"$DIR/log/$name.log" 2>&1 &
    echo $! >"$DIR/$name.pid"
    wait $! || sleep 1
  done
}

# crash DAEMON: kills it, by its ID within its role. apiserver and nodeN-containerd come back; controller-manager and
# scheduler do not.
crash() {
  local role=control-plane
  [[ $1 != *-containerd ]] || role=${1%-containerd}
  on_node "$role" kill -KILL "$(cat "$DIR/$1.pid")"
}

# kill_children PID: succeeds once that process has ended. One that has only just been started has no child yet.
kill_children() {
  local child
  for child in $(pgrep -P "$1"); do kill -KILL "$child"; done
  ! grep -qa . "/proc/$1/cmdline"
}

make_credentials() {
  cd "$DIR" || exit
  openssl req -x509 -newkey rsa:2048 -nodes -days 30 -subj /CN=ca -keyout ca.key -out ca.crt 2>/dev/null
  openssl genrsa -out sa.key 2048 2>/dev/null
  sign api /CN=kube-apiserver "subjectAltName=IP:$API_IP,IP:$CP_IP,DNS:kubernetes.default.svc"
  sign admin /O=system:masters/CN=admin extendedKeyUsage=clientAuth
  kubectl config set-cluster "$NAME" --server="https://$API_IP" --certificate-authority=ca.crt --embed-certs
  kubectl config set-credentials admin --client-certificate=admin.crt --client-key=admin.key --embed-certs
  kubectl config set-context "$NAME" --cluster="$NAME" --user=admin
  kubectl config use-context "$NAME"
  printf 'apiVersion: audit.k8s.io/v1\nkind: Policy\nomitStages: [RequestReceived]\nrules:\n- {level: Metadata, userGroups: [system:serviceaccounts]}\n' >audit.yaml
} >/dev/null

sign() {
  openssl req -newkey rsa:2048 -nodes -subj "$2" -keyout "$1.key" 2>/dev/null |
    openssl x509 -req -CA ca.crt -CAkey ca.key -days 30 -extfile <(echo "$3") -out "$1.crt" 2>/dev/null
}

# registry NAME ADDRESS MORE-CONFIGURATION
registry() {
  printf 'version: 0.1\nlog: {level: warn}\nstorage: {filesystem: {rootdirectory: %s}, delete: {enabled: true}}\nhttp: {addr: "%s"}\n%s\n' \
    "$DIR/registry-$1" "$2" "$3" >"registry-$1.yaml"
  docker-registry serve "registry-$1.yaml" >"log/registry-$1.log" 2>&1
}

role_control_plane() {
  cd "$DIR" || exit
  write_htpasswd htpasswd
  registry open "$PUSH_OPEN" '' &
  registry private "$PUSH_PRIVATE" 'auth: {htpasswd: {realm: test, path: htpasswd}}' &
  mkdir -p etcd && mount -t tmpfs -o mode=700 tmpfs etcd
  "${CLUSTER_ETCD:-etcd}" --data-dir etcd --logger zap --log-level warn >log/etcd.log 2>&1 &
  supervise apiserver \
    kube-apiserver --etcd-servers=http://127.0.0.1:2379 --secure-port=443 --advertise-address=$CP_IP \
      --service-cluster-ip-range=10.96.0.0/16 --tls-cert-file=api.crt --tls-private-key-file=api.key \
      --client-ca-file=ca.crt --kubelet-client-certificate=admin.crt --kubelet-client-key=admin.key \
      --kubelet-preferred-address-types=InternalIP --service-account-issuer=https://kubernetes.default.svc \
      --service-account-key-file=sa.key --service-account-signing-key-file=sa.key --authorization-mode=RBAC \
      --enable-admission-plugins=OwnerReferencesPermissionEnforcement,ExtendedResourceToleration,PodNodeSelector \
      --allow-privileged --enable-aggregator-routing --feature-gates="$(feature_gates '=')" \
      --audit-policy-file=audit.yaml --audit-log-path=log/audit.log --audit-log-maxsize=10000 &
  wait_for "the API server" kubectl get --raw /readyz
  kube-controller-manager --kubeconfig=admin.conf --leader-elect=false --secure-port=0 --root-ca-file=ca.crt \
    --node-monitor-grace-period="$((50 * CLUSTER_TIMEOUT_FACTOR))s" \
    --flex-volume-plugin-dir="$DIR/volume-plugins" --kube-api-qps=200 --kube-api-burst=400 \
    --service-account-private-key-file=sa.key >log/controller-manager.log 2>&1 &
  echo $! >controller-manager.pid
  kube-scheduler --kubeconfig=admin.conf --leader-elect=false --secure-port=0 >log/scheduler.log 2>&1 &
  echo $! >scheduler.pid
  wait
}

# background NAME COMMAND...: runs a program beside the control plane until `down`; its output goes to log/NAME.log.
background() { local name=$1; shift; spawn "$NAME-cp" "$name" role_run "$@"; }
role_run() { exec "$@"; }

up() {
  local -i count=${1:-3} i
  check_host
  check_node_settings
  # After sudo, the user has installed them.
  [ -n "${SUDO_UID:-}" ] || install_tools
  down
  mkdir -p "$DIR"/{log,pid,tmp}
  [ -e /dev/loop-control ] || modprobe loop
  prepare_cgroups
  record_versions
  make_credentials
  ip netns add "$NAME-cp"
  inside sh -ec "ip link set lo up; ip addr add $API_IP/32 dev lo; ip link add lan type bridge
    ip link set lan address 02:00:0a:58:00:01; ip addr add $CP_IP/24 dev lan; ip link set lan up
    sysctl -qw net.ipv4.ip_forward=1"
  spawn "$NAME-cp" control-plane role_control_plane
  wait_for "the API server" inside curl -sfk "https://$API_IP/readyz"
  sample pause:3.10
  for ((i = 1; i <= count; i++)); do start_node "$i"; done
  for ((i = 1; i <= count; i++)); do wait_for "node$i" node_ready "$i"; done
  wait_for "the default service account" inside kubectl get serviceaccount default
}

# Also clears away what a crash left behind.
down() {
  local role
  [[ ! -e $DIR || -O $DIR ]] || die "$DIR belongs to another user: set CLUSTER_DIR"
  for role in "$DIR"/pid/*; do
    role=$(basename "$role")
    if [[ $role == node* ]]; then stop_node "$role"; else stop "$role"; fi
  done
  ip netns list | awk -v ours="^$NAME-(cp|node[0-9]+)$" '$1 ~ ours {print $1}' | xargs -rn1 ip netns delete
  restore_cgroups
  [ ! -d "$DIR/pid" ] || rm -rf "$DIR"
}
