# A tag such as v0.1.0 makes a draft release with a tarball, a .deb and a wheel for each processor, and
# the reader for macOS.
name: release

on:
  push:
    tags: ["v*"]

permissions: {}

jobs:
  package:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
      - name: Install Rust
        run: |
          rustup toolchain install 1.95 --profile minimal --component rust-src
          rustup default 1.95
      - name: Build the packages, and record with them
        run: cargo xtask package
      - name: Check that the tag is the version
        run: test -f "target/package/gpufl_${GITHUB_REF_NAME#v}_amd64.deb"
      - name: Check that the wheels are there, for glibc 2.28
        run: |
          ls target/package/gpufl_profiler-*-py3-none-manylinux_2_28_x86_64.whl
          ls target/package/arm64/gpufl_profiler-*-py3-none-manylinux_2_28_aarch64.whl
      - uses: actions/upload-artifact@v4
        with:
          name: packages
          path: target/package

  macos:
    runs-on: macos-15
    timeout-minutes: 60
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Install Rust
        run: |
          rustup toolchain install 1.95 --profile minimal
          rustup default 1.95
      - name: Build the reader
        run: cargo build --release --locked --no-default-features --features page
      - name: Open a recording with it
        run: |
          target/release/gpufl report tests/fixtures/training
          target/release/gpufl report tests/fixtures/training -o target/training.html
      - name: Pack it
        run: |
          name="gpufl-${GITHUB_REF_NAME#v}-$(uname -m)-macos"
          mkdir -p "$name/bin" "$name/share/doc/gpufl"
          cp target/release/gpufl "$name/bin"
          cp LICENSE-APACHE LICENSE-MIT "$name/share/doc/gpufl"
          tar -czf "$name.tar.gz" "$name"
      - uses: actions/upload-artifact@v4
        with:
          name: macos
          path: gpufl-*-macos.tar.gz

  # Only this job can write to the repository, and it runs none of the build's code.
  publish:
    needs: [package, macos]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - name: Put all in one folder, with one list of checksums
        run: |
          mv arm64/gpufl* .
          rm -r arm64
          sha256sum gpufl* >SHA256SUMS
      - run: gh release create "$GITHUB_REF_NAME" --draft --generate-notes ./*
        env:
          GH_REPO: ${{ github.repository }}
          GH_TOKEN: ${{ github.token }}
