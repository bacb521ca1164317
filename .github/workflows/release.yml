# A tag such as v0.1.0 makes a draft release with the tarball, the .deb and the wheel.
name: release

on:
  push:
    tags: ["v*"]

permissions: {}

jobs:
  package:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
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
      - name: Check that the wheel is there, for glibc 2.28
        run: ls target/package/gpufl_profiler-*-py3-none-manylinux_2_28_x86_64.whl
      - uses: actions/upload-artifact@v4
        with:
          name: packages
          path: target/package

  # Only this job can write to the repository, and it runs none of the build's code.
  publish:
    needs: package
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: packages
      - run: gh release create "$GITHUB_REF_NAME" --draft --generate-notes ./*
        env:
          GH_REPO: ${{ github.repository }}
          GH_TOKEN: ${{ github.token }}
