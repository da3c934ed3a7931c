# From the repository's root: docker build -f docker/Dockerfile -t graphtap .

ARG BUILD_IMAGE=docker.io/library/rust:1.95-bookworm
# Holds libc, OpenSSL and root certificates, and no shell.
ARG RUN_IMAGE=gcr.io/distroless/cc-debian12:nonroot

FROM $BUILD_IMAGE AS build
ARG PROFILE=release
# The image that runs it has no zlib.
ENV LIBZ_SYS_STATIC=1
WORKDIR /src
COPY Cargo.toml Cargo.lock ./
COPY config config
COPY src src
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/src/target \
    cargo install --path . --locked --profile "$PROFILE" --root /installed \
 && mv /installed/bin/graphtap /graphtap \
 && mkdir /state

FROM $RUN_IMAGE
COPY --from=build /graphtap /usr/local/bin/graphtap
COPY --from=build --chown=65532:65532 /state /var/lib/graphtap
ENV GRAPHTAP_STATE_DIR=/var/lib/graphtap
USER 65532:65532
ENTRYPOINT ["/usr/local/bin/graphtap"]
CMD ["--help"]
