# shellcheck shell=bash
# Which Kubernetes and containerd a cluster or a node runs. Each version has a folder of its own in $TOOLS.

declare -rA KUBERNETES_RELEASES=([1.30]=1.30.3 [1.32]=1.32.3 [1.34]=1.34.3)
# The Debian release that has each containerd.
declare -rA CONTAINERD_SOURCES=([1.6]=bookworm [1.7]=trixie [2.x]=testing)
declare -ra CONTAINERDS_NEWEST_FIRST=(2.x 1.7 1.6)

choose_kubernetes() {
  export CLUSTER_KUBERNETES=${CLUSTER_KUBERNETES:-1.34}
  K8S_VERSION=${KUBERNETES_RELEASES[$CLUSTER_KUBERNETES]:-}
  [ -n "$K8S_VERSION" ] || die "CLUSTER_KUBERNETES must be 1.30, 1.32 or 1.34"
  KUBERNETES_TOOLS=$TOOLS/kubernetes-$CLUSTER_KUBERNETES
  PATH=$KUBERNETES_TOOLS/bin:$PATH
}

# feature_gates SEPARATOR: prints the gates that the tests need and this Kubernetes has.
feature_gates() { [ "$CLUSTER_KUBERNETES" != 1.34 ] || echo "ImageVolume${1}true"; }

# Takes the containerd that was asked for, or else the newest that is installed.
choose_containerd() {
  REQUESTED_CONTAINERD=${REQUESTED_CONTAINERD-${CLUSTER_CONTAINERD:-}}
  export CLUSTER_CONTAINERD=${REQUESTED_CONTAINERD:-$(newest_containerd)}
  export CLUSTER_DISCARD_LAYERS=${CLUSTER_DISCARD_LAYERS:-false}
  [[ $CLUSTER_CONTAINERD == /* || -n ${CONTAINERD_SOURCES[$CLUSTER_CONTAINERD]:-} ]] ||
    die "CLUSTER_CONTAINERD must be 1.6, 1.7, 2.x, or the full path of a folder with the programs of a containerd 2"
  [[ $CLUSTER_DISCARD_LAYERS =~ ^(true|false)$ ]] || die "CLUSTER_DISCARD_LAYERS must be true or false"
  CONTAINERD_PROGRAMS=$(containerd_folder "$CLUSTER_CONTAINERD")
  PATH=$CONTAINERD_PROGRAMS:$PATH
}

# containerd_folder VERSION|FOLDER: prints where containerd, its shim and ctr are.
containerd_folder() { if [[ $1 == /* ]]; then echo "$1"; else echo "$TOOLS/containerd-$1/usr/bin"; fi; }

has_containerd() { [ -x "$(containerd_folder "$1")/containerd" ]; }

newest_containerd() {
  local version
  for version in "${CONTAINERDS_NEWEST_FIRST[@]}"; do
    if has_containerd "$version"; then break; fi
  done
  echo "$version"
}

# Installs every containerd that can be had, so that a test can add a node with any of them.
install_containerds() {
  local version folder
  for version in "${CONTAINERDS_NEWEST_FIRST[@]}"; do
    if has_containerd "$version"; then continue; fi
    folder=$TOOLS/containerd-$version
    # A newer release's package may need a newer C library than the host has, or hold another version by now.
    if ! debian_release_unpacked "${CONTAINERD_SOURCES[$version]}" containerd "$folder" ||
      [[ $("$folder/usr/bin/containerd" --version) != *" ${version%.x}."* ]]; then
      rm -rf "$folder"
      echo "cluster: containerd $version cannot be had from Debian ${CONTAINERD_SOURCES[$version]}" >&2
    fi
  done
  has_containerd "$(newest_containerd)" || install_own_containerd
  choose_containerd
  has_containerd "$CLUSTER_CONTAINERD" || die "containerd $CLUSTER_CONTAINERD is not installed"
  [[ -n $REQUESTED_CONTAINERD || $CLUSTER_CONTAINERD == 2.x ]] ||
    echo "cluster: falling back to containerd $CLUSTER_CONTAINERD" >&2
}

# Ubuntu has no Debian mirror, so it gets the one containerd that it packages.
install_own_containerd() {
  local version folder=$TOOLS/containerd-own
  mkdir -p "$folder"
  (cd "$folder" && apt-get download -q containerd && dpkg-deb -x ./*.deb . && rm ./*.deb)
  version=$("$folder/usr/bin/containerd" --version | sed -E 's/.* v?(1\.[0-9]+|2)\.[0-9].*/\1/; s/^2$/2.x/')
  mv "$folder" "$TOOLS/containerd-$version"
}

record_versions() {
  echo "$CLUSTER_KUBERNETES $CLUSTER_DISCARD_LAYERS $CLUSTER_CONTAINERD" >"$DIR/versions"
  echo "Kubernetes $K8S_VERSION, containerd $(containerd --version | cut -d' ' -f3)," \
    "layers $([ "$CLUSTER_DISCARD_LAYERS" = true ] && echo discarded || echo kept)"
}

# Makes the running cluster's versions the defaults.
recall_versions() {
  local kubernetes containerd discard
  [ -f "$DIR/versions" ] || return 0
  read -r kubernetes discard containerd <"$DIR/versions"
  : "${CLUSTER_KUBERNETES:=$kubernetes}" "${CLUSTER_CONTAINERD:=$containerd}" "${CLUSTER_DISCARD_LAYERS:=$discard}"
}
