name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: test-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: ./.github/actions/prepare
      - uses: mamba-org/setup-micromamba@v3
      - uses: actions/cache@v5
        with:
          path: ~/.cache/huggingface/hub
          key: test-models-${{ hashFiles('recipes/*.toml') }}
      - run: .ci/run

  # The programs that .ci/run installs are for Linux, so this runs what differs by system, and one real build.
  macos:
    runs-on: macos-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: ./.github/actions/prepare
      - run: make test ARGS='tests/core tests/text/chat tests/runtime/test_model.py tests/runtime/test_install.py'
      - run: make smollm2-135m-instruct

  # Compilers for ARM fuse multiply and add. Built without that, ggml must give the kernels' bytes on NEON too.
  arm:
    runs-on: ubuntu-24.04-arm
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: ./.github/actions/prepare
      - run: make test ARGS='tests/convert/quantize -k "real_weights or on_grids or equals_llama_quantize"'
        env:
          WHEELS: ""
          CMAKE_ARGS: -DCMAKE_C_FLAGS=-ffp-contract=off
