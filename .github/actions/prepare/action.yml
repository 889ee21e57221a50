name: Prepare
description: Python, and the caches that spare a run from compiling llama.cpp and the kernels.
runs:
  using: composite
  steps:
    - uses: actions/setup-python@v6
      with:
        python-version: "3.11"
    - uses: actions/cache@v5
      with:
        path: ~/.cache/pip
        key: tools-${{ runner.os }}-${{ runner.arch }}-${{ github.job }}-${{ hashFiles('constraints.txt', '.tool/constraints.txt') }}
        restore-keys: tools-${{ runner.os }}-${{ runner.arch }}-
    # GitHub never saves a key twice, and each job may compile other kernels, so each saves under its own.
    - uses: actions/cache@v5
      with:
        path: ~/.cache/ggufpress
        key: kernels-${{ runner.os }}-${{ runner.arch }}-${{ github.job }}-${{ github.run_id }}-${{ strategy.job-index }}
        restore-keys: |
          kernels-${{ runner.os }}-${{ runner.arch }}-${{ github.job }}-
          kernels-${{ runner.os }}-${{ runner.arch }}-
    # A cached wheel that was tuned to one runner's processor would crash on the next.
    - run: echo 'CMAKE_ARGS=-DGGML_NATIVE=OFF' >> "$GITHUB_ENV"
      shell: bash
