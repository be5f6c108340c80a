# shellcheck shell=bash
# Test images, and the registries that hold them.
#
# Nodes of the local and kind drivers know these names:
#   public.test, docker.io, ghcr.io, registry.k8s.io   one open registry
#   private.test, registry.example.com   wants the password below
#   cloud.test         the same registry; the kubelets have its password, as with a cloud's credential provider
#   gate0.test ... gate7.test   ports 5010 to 5017, where a test may listen (local driver)
#   slow0.test ... slow5.test   ports 5020 to 5025, where a test may put a slow way to the open registry (local driver)
#   slow-cloud0.test ...        the same ports, for a slow way to cloud.test
#   mirrored.test      as cloud.test, behind a mirror on gate6.test's port, which is dead unless a test listens (local driver)
#   dead-mirror.test   as cloud.test, behind a mirror on gate7.test's port, which is always dead (local driver)

declare -r LOGIN=tester:open-sesame
# shellcheck disable=SC2016 # a bcrypt hash
declare -r HTPASSWD='tester:$2y$04$buGgoKv3LvMFp9parkPfF.sjJVdU8AxvpngakyhFCPEI9uMYWf6SG'

# mirror FOLDER NAME ADDRESS: tells containerd where a registry is.
mirror() {
  mkdir -p "$1/$2"
  printf 'server = "http://%s"\n[host."http://%s"]\n' "$3" "$3" >"$1/$2/hosts.toml"
}

# mirror_with_upstream FOLDER NAME MIRROR UPSTREAM: containerd tries the mirror first.
mirror_with_upstream() {
  mkdir -p "$1/$2"
  printf 'server = "http://%s"\n[host."http://%s"]\ncapabilities = ["pull", "resolve"]\n' "$4" "$3" >"$1/$2/hosts.toml"
}

# mirrors FOLDER OPEN PRIVATE
mirrors() {
  local name
  for name in "$2" public.test docker.io ghcr.io registry.k8s.io; do mirror "$1" "$name" "$2"; done
  for name in "$3" private.test registry.example.com cloud.test; do mirror "$1" "$name" "$3"; done
}

write_htpasswd() { echo "$HTPASSWD" >"$1"; }

kubelet_credentials() {
  jq -n --arg login "$LOGIN" \
    '{auth: ($login | @base64)} as $auth | $ARGS.positional | {auths: map({(.): $auth}) | add}' \
    --args cloud.test mirrored.test dead-mirror.test slow-cloud{0..5}.test
}

# copy_image SOURCE REFERENCE: a reference with no registry goes to the open one.
copy_image() {
  local -a options=("${PUSH_OPTIONS[@]}")
  local target=$PUSH_OPEN/${2#"$REGISTRY"/}
  case $2 in
    private.test/* | registry.example.com/* | cloud.test/* | mirrored.test/* | dead-mirror.test/* | slow-cloud?.test/*)
      target=$PUSH_PRIVATE/${2#*/}; options+=(--dest-creds "$LOGIN") ;;
    gate?.test/* | slow?.test/* | docker.io/* | ghcr.io/*) target=$PUSH_OPEN/${2#*/} ;;
  esac
  inside skopeo --insecure-policy copy -q "${options[@]}" "$1" "docker://$target"
}

# push REFERENCE ROOTFS [ENTRYPOINT...]: makes an image with an ID of its own. ROOTFS has a folder for each layer,
# with colons between them.
push() {
  local reference=$1 work folder; work=$(mktemp -d)
  local -a folders layers=()
  IFS=: read -ra folders <<<"$2"; shift 2
  for folder in "${folders[@]}"; do
    layers+=("layer${#layers[@]}.tar")
    tar -C "$folder" --owner=0 --group=0 --mtime=@0 --sort=name -cf "$work/${layers[-1]}" .
  done
  jq -n --arg hashes "$(cd "$work" && sha256sum "${layers[@]}" | cut -c1-64)" --arg push "$reference $work" \
    --arg architecture "${IMAGE_ARCH:-$(uname -m | sed 's/x86_64/amd64/; s/aarch64/arm64/')}" --arg user "${IMAGE_USER:-}" \
    '{architecture: $architecture, os: "linux", created: (now | todate), rootfs: {type: "layers",
      diff_ids: ($hashes | split("\n") | map("sha256:" + .))},
      config: {Entrypoint: $ARGS.positional, User: $user, Env: ["PATH=/usr/local/bin:/usr/bin:/bin"], Labels: {push: $push}}}' \
    --args -- "$@" >"$work/config.json"
  jq -n '[{Config: "config.json", Layers: $ARGS.positional}]' --args "${layers[@]}" >"$work/manifest.json"
  tar -C "$work" -cf "$work/image.tar" manifest.json config.json "${layers[@]}"
  copy_image "docker-archive:$work/image.tar" "$reference"
  rm -rf "$work"
}

# sample REFERENCE [MIB]: pushes a busybox that runs until it is stopped, padded with that much random data.
sample() {
  local rootfs applet; rootfs=$(mktemp -d); chmod 755 "$rootfs"; mkdir "$rootfs/bin"
  cp "$(find "$TOOLS/debian" -type f -path '*/bin/busybox' | head -n 1)" "$rootfs/bin/"
  for applet in sh sleep true false ls cat wget; do ln -s busybox "$rootfs/bin/$applet"; done
  head -c "${2:-0}M" /dev/urandom >"$rootfs/data"
  push "$1" "$rootfs" /bin/sh -c 'trap "exit 0" TERM; sleep 2147483647 & wait'
  rm -rf "$rootfs"
}
