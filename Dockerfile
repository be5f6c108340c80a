# Alpine's toolchain targets musl, so the binary is static.
ARG BUILDER=docker.io/library/rust:1.95-alpine
FROM ${BUILDER} AS build
RUN command -v cc >/dev/null || apk add --no-cache gcc musl-dev
WORKDIR /source
COPY Cargo.toml Cargo.lock build.rs ./
COPY proto proto
COPY src src
RUN target=$(rustc --print host-tuple) \
 && RUSTFLAGS='-C target-feature=+crt-static' cargo build --locked --release --target "$target" \
 && cp "target/$target/release/stowage" /stowage

FROM scratch
LABEL org.opencontainers.image.title=stowage org.opencontainers.image.licenses=Apache-2.0
COPY --from=build /stowage /stowage
USER 65532:65532
ENTRYPOINT ["/stowage"]
