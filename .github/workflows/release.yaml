name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

env:
  REGISTRY: ghcr.io
  TAG: ${{ github.ref_name }}

jobs:
  test:
    runs-on: ubuntu-24.04
    container:
      image: rust:1.95-bookworm
      # The tests run a kubelet, and containers in it.
      options: --privileged --volume /var/lib/containers
    steps:
      - uses: actions/checkout@v5
      - name: Check that the tag is the version
        run: |
          grep --quiet --line-regexp "version = \"${TAG#v}\"" Cargo.toml
      - run: rustup component add clippy rustfmt && .ci/run

  images:
    needs: test
    strategy:
      matrix:
        include:
          - {platform: amd64, runner: ubuntu-24.04}
          - {platform: arm64, runner: ubuntu-24.04-arm}
          - {platform: windows, runner: ubuntu-24.04}
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v5
      - run: sudo apt-get update && sudo apt-get install -y buildah
      - if: matrix.platform != 'windows'
        run: deploy/images/build target/images
      - if: matrix.platform == 'windows'
        name: Build with BuildKit, which writes the layers that Windows needs
        run: |
          mkdir -p target/images
          docker buildx create --use
          for name in outrigger csi-node-driver-registrar livenessprobe; do
            docker buildx build --platform windows/amd64 --target "$name-windows" --provenance=false \
              --output "type=docker,name=$name:$TAG,dest=target/images/$name.tar" .
          done
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.platform }}
          path: target/images

  plugin:
    needs: test
    runs-on: ubuntu-24.04
    container: rust:1.95-bookworm
    steps:
      - uses: actions/checkout@v5
      - run: |
          cargo build --locked --release -p kubectl-outrigger
          deploy/plugin/package target/release/kubectl-outrigger target/plugin "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY"
      - uses: actions/upload-artifact@v4
        with:
          name: plugin
          path: target/plugin

  publish:
    needs: [images, plugin]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/download-artifact@v5
        with:
          path: built
      - uses: azure/setup-helm@v4
      - name: Log in
        run: |
          sudo apt-get update && sudo apt-get install -y buildah skopeo
          echo "REPOSITORY=$REGISTRY/${GITHUB_REPOSITORY,,}" >>"$GITHUB_ENV"
          buildah login --username "$GITHUB_ACTOR" --password-stdin "$REGISTRY" <<<"$GH_TOKEN"
          helm registry login --username "$GITHUB_ACTOR" --password-stdin "$REGISTRY" <<<"$GH_TOKEN"
      - name: Push the images
        run: |
          for archive in built/amd64/*.tar; do
            name=$(basename "$archive" .tar)
            image=$REPOSITORY/$name:$TAG
            if [ "$name" = outrigger ]; then image=$REPOSITORY:$TAG; fi
            buildah manifest create "$name"
            for variant in built/*/"$name.tar"; do
              platform=$(basename "$(dirname "$variant")")
              skopeo copy "docker-archive:$variant" "docker://$image-$platform"
              buildah manifest add "$name" "docker://$image-$platform"
            done
            buildah manifest push --all "$name" "docker://$image"
          done
      - name: Push the charts, and attach them, the component and the plugin to the release
        run: |
          sed -i "s|localhost/outrigger|$REPOSITORY|" deploy/charts/outrigger/values.yaml deploy/kustomize/kustomization.yaml
          helm package deploy/charts/outrigger deploy/charts/outrigger-driver --destination packaged
          for chart in packaged/*.tgz; do helm push "$chart" "oci://$REPOSITORY/charts"; done
          gh release create "$TAG" --generate-notes packaged/*.tgz deploy/kustomize/kustomization.yaml built/plugin/*
