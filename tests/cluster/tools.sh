# shellcheck shell=bash
# Finds or installs what a cluster needs. Daemons are only unpacked into $TOOLS, so no system service is set up.

has() { command -v "$1" >/dev/null; }

apt_ready() {
  has apt-get || die "$* is missing, and only on Debian and Ubuntu can it be installed for you: see docs/testing.md"
  [ -n "${APT_UPDATED:-}" ] || as_root apt-get update -q
  APT_UPDATED=1
}

as_root() { if [ "$EUID" = 0 ]; then "$@"; else sudo "$@"; fi; }

# debian_programs PROGRAM=PACKAGE...
debian_programs() {
  local -a missing=()
  local pair
  for pair; do has "${pair%=*}" || missing+=("${pair#*=}"); done
  ((${#missing[@]})) || return 0
  apt_ready "${missing[@]}"
  as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -q --no-install-recommends "${missing[@]}"
}

# debian_unpacked PACKAGE...
debian_unpacked() {
  local package work
  for package; do
    [ ! -e "$TOOLS/debian/.$package" ] || continue
    apt_ready "$package"
    work=$(mktemp -d); chmod 777 "$work"
    (cd "$work" && apt-get download -q "$package" && dpkg-deb -x ./*.deb "$TOOLS/debian")
    rm -rf "$work"; touch "$TOOLS/debian/.$package"
  done
}

# debian_release_unpacked RELEASE PACKAGE FOLDER: unpacks a package of any Debian release, and leaves apt's own state alone.
debian_release_unpacked() {
  local release=$1 package=$2 folder=$3 work mirror
  local -i status=0
  has apt-get || return
  apt_ready "$package"
  # shellcheck disable=SC2016 # apt's own notation
  mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
  [ -n "$mirror" ] || return
  work=$(mktemp -d); chmod 777 "$work"
  local -a apt=(apt-get -q -o "Dir::Etc::SourceList=$work/sources.list" -o Dir::Etc::SourceParts=-
    -o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work")
  mkdir -p "$work/lists/partial"; echo "deb $mirror $release main" >"$work/sources.list"
  (cd "$work" && "${apt[@]}" update && "${apt[@]}" download "$package" && dpkg-deb -x ./*.deb files &&
    rm -rf "$folder" && mv files "$folder") || status=1
  rm -rf "$work"
  return "$status"
} >&2

# Prints the path of an etcd that lets the API server answer lists from its cache: 3.5.13 or later, from Debian 13.
recent_etcd() {
  mkdir -p "$TOOLS"
  [ -x "$TOOLS/etcd/usr/bin/etcd" ] || debian_release_unpacked trixie etcd-server "$TOOLS/etcd" ||
    die "please install etcd 3.5.13 or later, and name it in CLUSTER_ETCD"
  echo "$TOOLS/etcd/usr/bin/etcd"
}

# conda_forge FOLDER PACKAGE...
conda_forge() {
  local folder=$1 manager; shift
  [ "$(cat "$folder/.packages" 2>/dev/null)" != "$*" ] || return 0
  manager=$(command -v micromamba mamba conda | head -n 1) || true
  [ -n "$manager" ] || die "micromamba is missing, which fetches Kubernetes and Helm from conda-forge: see \
https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html (mamba or conda will do too)"
  rm -rf "$folder"
  "$manager" create -y -q -p "$folder" --override-channels -c conda-forge "$@"
  echo "$*" >"$folder/.packages"
}

install_tools() {
  mkdir -p "$TOOLS/debian"
  # This comes first, so that nothing is installed on a host that lacks the one thing that cannot be.
  conda_forge "$TOOLS/clients" kubernetes-helm trivy=0.70
  debian_programs cc=build-essential skopeo=skopeo jq=jq curl=curl openssl=openssl shellcheck=shellcheck
  debian_unpacked busybox-static prometheus
  driver_tools
  conda_forge "$KUBERNETES_TOOLS" "kubernetes-client=$K8S_VERSION" "${DRIVER_PACKAGES[@]}"
}
