# The default target holds every program. Each program's name is a target too, with upstream's entrypoint.

# Debian with Rust, on the architecture of the image that is wanted.
ARG BUILDER=docker.io/library/rust:1.95-bookworm
ARG WINDOWS_BASE=mcr.microsoft.com/oss/kubernetes/windows-host-process-containers-base-image:v1.0.0

FROM --platform=$BUILDPLATFORM $BUILDER AS builder
# It lists the crates inside each binary, where scanners find them.
RUN cargo install --locked --debug --root /opt/auditable cargo-auditable@0.7.7
ENV PATH=/opt/auditable/bin:$PATH
WORKDIR /src

FROM builder AS linux-build
ARG TARGETARCH
ARG BUILDARCH
RUN [ "$TARGETARCH" = "$BUILDARCH" ] || { echo "Build the $TARGETARCH images on an $TARGETARCH machine." >&2; exit 1; }
COPY . .
RUN --mount=type=cache,target=/src/target \
    folder=$(deploy/images/compile) && mkdir /out && find "$folder" -maxdepth 1 -type f -executable -exec cp {} /out \;

FROM builder AS windows-build
RUN apt-get update && apt-get install -y --no-install-recommends gcc-mingw-w64-x86-64 && rustup target add x86_64-pc-windows-gnu
COPY . .
RUN --mount=type=cache,target=/src/target \
    folder=$(deploy/images/compile x86_64-pc-windows-gnu) && mkdir /out && cp "$folder"/*.exe /out

# For HostProcess pods. Build these three with --platform=windows/amd64.
FROM $WINDOWS_BASE AS outrigger-windows
COPY --from=windows-build /out/ /
ENV PATH='C:\Windows\system32;C:\Windows'

FROM outrigger-windows AS csi-node-driver-registrar-windows
ENTRYPOINT ["csi-node-driver-registrar.exe"]

FROM outrigger-windows AS livenessprobe-windows
ENTRYPOINT ["livenessprobe.exe"]

# As upstream's, the images run as root by default, because a driver's socket is often root's alone.
FROM scratch AS node-base
LABEL org.opencontainers.image.title=Outrigger org.opencontainers.image.licenses=Apache-2.0
COPY LICENSE /

# The public roots are for a kubeconfig that names no authority.
FROM node-base AS controller-base
COPY --from=builder /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/

FROM controller-base AS csi-provisioner
COPY --from=linux-build /out/csi-provisioner /
ENTRYPOINT ["/csi-provisioner"]

FROM controller-base AS csi-attacher
COPY --from=linux-build /out/csi-attacher /
ENTRYPOINT ["/csi-attacher"]

FROM controller-base AS csi-resizer
COPY --from=linux-build /out/csi-resizer /
ENTRYPOINT ["/csi-resizer"]

FROM controller-base AS csi-snapshotter
COPY --from=linux-build /out/csi-snapshotter /
ENTRYPOINT ["/csi-snapshotter"]

FROM controller-base AS snapshot-controller
COPY --from=linux-build /out/snapshot-controller /
ENTRYPOINT ["/snapshot-controller"]

FROM node-base AS csi-node-driver-registrar
COPY --from=linux-build /out/csi-node-driver-registrar /
ENTRYPOINT ["/csi-node-driver-registrar"]

FROM node-base AS livenessprobe
COPY --from=linux-build /out/livenessprobe /
ENTRYPOINT ["/livenessprobe"]

FROM controller-base AS csi-preflight
COPY --from=linux-build /out/csi-preflight /
ENTRYPOINT ["/csi-preflight"]

FROM controller-base AS outrigger
COPY --from=linux-build /out/ /
