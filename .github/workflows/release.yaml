# A tag vVERSION publishes these, where NAME is ghcr.io/OWNER/REPOSITORY in lower case:
#   NAME:VERSION                          the image, for both architectures
#   NAME:VERSION-amd64, -arm64            its parts
#   NAME/charts/stowage:VERSION           the chart, with image.repository set to NAME
#   a GitHub release                      the image archives, the chart, the command line, its krew manifest, an SBOM,
#                                         and SHA256SUMS
# The images, the chart and SHA256SUMS are signed with this workflow's identity. SECURITY.md says how to verify them.
name: Release

on:
  push:
    tags: ["v*"]

permissions: {}

concurrency:
  group: release-${{ github.ref }}

defaults:
  run:
    shell: bash # also turns on pipefail

env:
  CHART: config/helm/stowage

jobs:
  chart:
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: read
    outputs:
      version: ${{ steps.names.outputs.version }}
      image: ${{ steps.names.outputs.image }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false

      - name: Check the tag
        id: names
        run: |
          version=${GITHUB_REF_NAME#v}
          # Semantic versioning without its "+", which an image's tag cannot hold.
          if ! [[ $version =~ ^[0-9]+\.[0-9]+\.[0-9]+(-[0-9A-Za-z.-]+)?$ ]]; then
            echo "::error::The tag must look like v1.2.3 or v1.2.3-rc.1"
            exit 1
          fi
          status=0
          expect() {
            [ "$2" = "$version" ] || { echo "::error::The tag says $version, but $1 is $2"; status=1; }
          }
          expect "version in Cargo.toml" "$(sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)"
          # appVersion is the image tag that the chart installs.
          for field in version appVersion; do
            expect "$field in Chart.yaml" "$(helm show chart "$CHART" | sed -n "s/^$field: //p")"
          done
          printf 'version=%s\nimage=ghcr.io/%s\n' "$version" "${GITHUB_REPOSITORY,,}" >>"$GITHUB_OUTPUT"
          exit "$status"

      - name: Package the chart
        env:
          VERSION: ${{ steps.names.outputs.version }}
          IMAGE: ${{ steps.names.outputs.image }}
        run: |
          sed -i -e '/^  # Required: /d' -e "s|^  repository: \"\"\$|  repository: $IMAGE|" "$CHART/values.yaml"
          cp LICENSE "$CHART"
          helm package "$CHART" --destination dist
          helm template stowage "dist/stowage-$VERSION.tgz" --kube-version 1.34.0 | grep -F "image: \"$IMAGE:$VERSION\""

      - uses: actions/upload-artifact@v7
        with:
          name: chart
          path: dist/*.tgz
          if-no-files-found: error

  image:
    needs: chart
    strategy:
      matrix:
        include:
          - {arch: amd64, runner: ubuntu-24.04}
          - {arch: arm64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    permissions:
      contents: read
    env:
      RUSTUP_TOOLCHAIN: "1.95"
      VERSION: ${{ needs.chart.outputs.version }}
      ARCH: ${{ matrix.arch }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false

      - name: Build the image
        run: |
          rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --no-self-update
          make image
          mv dist/stowage-image.tar "dist/stowage-image-$VERSION-$ARCH.tar"

      # With the image's own layer as the root, a binary that is not static cannot start.
      - name: Run the binary in the image
        run: |
          blob() { tar -xOf "dist/stowage-image-$VERSION-$ARCH.tar" "blobs/sha256/${1#sha256:}"; }
          manifest=$(tar -xOf "dist/stowage-image-$VERSION-$ARCH.tar" index.json | jq -r '.manifests[0].digest')
          blob "$(blob "$manifest" | jq -r .config.digest)" | jq -e '.architecture == env.ARCH'
          root=$RUNNER_TEMP/root
          mkdir -m 755 "$root"
          blob "$(blob "$manifest" | jq -r '.layers[0].digest')" | tar -xz -C "$root"
          stowage() { sudo chroot --userspec=65532:65532 "$root" /stowage "$@"; }
          stowage --version | grep -Fx "stowage $VERSION"
          stowage crds | grep -F 'name: imagejobs.eraser.sh'

      - uses: actions/upload-artifact@v7
        with:
          name: image-${{ matrix.arch }}
          path: dist/*.tar
          if-no-files-found: error

  command-line:
    needs: chart
    strategy:
      matrix:
        include:
          - {os: linux, arch: amd64, runner: ubuntu-24.04, flags: -C target-feature=+crt-static}
          - {os: linux, arch: arm64, runner: ubuntu-24.04-arm, flags: -C target-feature=+crt-static}
          - {os: darwin, arch: amd64, runner: macos-15-intel, flags: ""}
          - {os: darwin, arch: arm64, runner: macos-15, flags: ""}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    permissions:
      contents: read
    env:
      RUSTUP_TOOLCHAIN: "1.95"
      RUSTFLAGS: ${{ matrix.flags }}
      VERSION: ${{ needs.chart.outputs.version }}
      PLATFORM: ${{ matrix.os }}-${{ matrix.arch }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false

      - name: Build and pack it
        run: |
          rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --no-self-update
          target=$(rustc --print host-tuple)
          cargo build --locked --release --target "$target"
          cp "target/$target/release/stowage" .
          ./stowage --version | grep -Fx "stowage $VERSION"
          mkdir dist
          tar -czf "dist/stowage-$VERSION-$PLATFORM.tar.gz" stowage LICENSE

      - uses: actions/upload-artifact@v7
        with:
          name: command-line-${{ matrix.os }}-${{ matrix.arch }}
          path: dist/*.tar.gz
          if-no-files-found: error

  sbom:
    needs: chart
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    permissions:
      contents: read
    env:
      RUSTUP_TOOLCHAIN: "1.95"
      VERSION: ${{ needs.chart.outputs.version }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false

      # The image holds the binary alone, so the crates are all that there is to list.
      - name: List the crates
        run: |
          rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --no-self-update
          cargo install --locked cargo-cyclonedx --version '^0.5'
          cargo cyclonedx --format json --target all --spec-version 1.5
          mv stowage.cdx.json "stowage-$VERSION.cdx.json"

      - uses: actions/upload-artifact@v7
        with:
          name: sbom
          path: "*.cdx.json"
          if-no-files-found: error

  push:
    needs: [chart, image, command-line, sbom]
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    permissions:
      packages: write
      id-token: write
    env:
      VERSION: ${{ needs.chart.outputs.version }}
      IMAGE: ${{ needs.chart.outputs.image }}
    steps:
      - uses: actions/download-artifact@v8
        with:
          path: dist
          merge-multiple: true

      - name: Join the images in an index
        run: |
          mkdir layout
          for arch in amd64 arm64; do
            tar -xf "dist/stowage-image-$VERSION-$arch.tar" -C layout
            jq --arg arch "$arch" \
              '.manifests[0] | {mediaType, digest, size, platform: {os: "linux", architecture: $arch}}' \
              layout/index.json >"$arch.json"
          done
          jq -s --arg source "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" '{
            schemaVersion: 2, mediaType: "application/vnd.oci.image.index.v1+json", manifests: .,
            annotations: {
              "org.opencontainers.image.source": $source,
              "org.opencontainers.image.revision": env.GITHUB_SHA,
              "org.opencontainers.image.version": env.VERSION
            }}' amd64.json arm64.json >index
          digest=$(sha256sum index | cut -c1-64)
          cp index "layout/blobs/sha256/$digest"
          jq --arg digest "sha256:$digest" --argjson size "$(wc -c <index)" \
            '{schemaVersion, manifests: [{mediaType, $digest, $size}]}' index >layout/index.json

      - uses: sigstore/cosign-installer@v4.0.0

      - name: Log in
        env:
          TOKEN: ${{ github.token }}
        run: |
          skopeo login "${IMAGE%%/*}" --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          helm registry login "${IMAGE%%/*}" --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          cosign login "${IMAGE%%/*}" --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"

      # The chart goes last, so that it never names an image that is not there.
      - name: Push the images and the chart
        run: |
          copy() { skopeo copy --all --preserve-digests --retry-times 3 "$@"; }
          for arch in amd64 arm64; do
            copy "oci-archive:dist/stowage-image-$VERSION-$arch.tar" "docker://$IMAGE:$VERSION-$arch"
          done
          copy oci:layout "docker://$IMAGE:$VERSION"
          helm push "dist/stowage-$VERSION.tgz" "oci://$IMAGE/charts"

      - name: Sign them, and attach the SBOM
        run: |
          by_digest() { echo "$1@sha256:$(skopeo inspect --raw "docker://$1:$VERSION" | sha256sum | cut -c1-64)"; }
          cosign sign --yes --recursive "$(by_digest "$IMAGE")"
          cosign attest --yes --type cyclonedx --predicate "dist/stowage-$VERSION.cdx.json" "$(by_digest "$IMAGE")"
          cosign sign --yes "$(by_digest "$IMAGE/charts/stowage")"

  release:
    needs: [chart, push]
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: write
      id-token: write
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false

      - uses: sigstore/cosign-installer@v4.0.0

      - uses: actions/download-artifact@v8
        with:
          path: dist
          merge-multiple: true

      - name: Create the release
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
          VERSION: ${{ needs.chart.outputs.version }}
          IMAGE: ${{ needs.chart.outputs.image }}
        run: |
          config/krew/manifest "$VERSION" "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" dist >dist/stowage.yaml
          (cd dist && sha256sum stowage* >SHA256SUMS)
          cosign sign-blob --yes --bundle dist/SHA256SUMS.sigstore.json dist/SHA256SUMS
          cat >notes.md <<EOF
          \`\`\`sh
          helm install stowage oci://$IMAGE/charts/stowage --version $VERSION -n stowage-system --create-namespace
          \`\`\`

          The image is \`$IMAGE:$VERSION\`, for linux/amd64 and linux/arm64.
          The \`.tar\` files are the same images as OCI archives, and the \`.tar.gz\` files are the command line.
          EOF
          flags=()
          [[ $VERSION != *-* ]] || flags+=(--prerelease)
          gh release create "v$VERSION" dist/* --verify-tag --title "Stowage $VERSION" \
            --notes-file notes.md "${flags[@]}"
