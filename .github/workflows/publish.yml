# Keeps the calling repository's recipes published. release.yml shows how to call it.
# Names reach the shell only as quoted variables.
name: Publish

on:
  workflow_call:
    inputs:
      ggufpress:
        description: The repository that holds ggufpress. Leave it empty if that is the caller's.
        type: string
      ref:
        description: Its branch, tag or commit.
        type: string
      recipe:
        description: One recipe's name. Leave it empty for all.
        type: string
    secrets:
      HF_TOKEN:
        required: true

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  watch:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    outputs:
      stale: ${{ steps.watch.outputs.stale }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/checkout@v5
        with:
          repository: ${{ inputs.ggufpress || github.repository }}
          ref: ${{ inputs.ref }}
          path: .tool
          persist-credentials: false
      - uses: ./.tool/.github/actions/prepare
      # With torch, since a pytorch_model.bin cannot be read without it.
      - run: make -C .tool install-reference
      - id: watch
        env:
          GITHUB_TOKEN: ${{ github.token }} # For fetching a recipe's runtime.
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
          RECIPE: ${{ inputs.recipe }}
        run: |
          status=0
          .tool/.venv/bin/ggufpress watch --json -- ${RECIPE:+"$RECIPE"} > watch.json || status=$?
          .tool/.venv/bin/python -m json.tool watch.json | sed 's/^/    /' >> "$GITHUB_STEP_SUMMARY"
          .tool/.venv/bin/python - >> "$GITHUB_OUTPUT" <<'PYTHON'
          import json
          stale = json.load(open("watch.json")).get("stale", [])[:256]  # GitHub's limit; the rest go next time.
          print("stale=" + json.dumps([{key: task[key] for key in ("recipe", "source", "runner")} for task in stale]))
          PYTHON
          exit "$status"

  publish:
    needs: watch
    # A recipe that could not be looked at fails `watch`, and does not hold up the others.
    if: ${{ !cancelled() && needs.watch.outputs.stale && needs.watch.outputs.stale != '[]' }}
    name: ${{ matrix.source }}
    runs-on: ${{ matrix.runner }}
    # Five days, the most for a self-hosted runner. Without this, GitHub stops any job after six hours.
    timeout-minutes: 7200
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.watch.outputs.stale) }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/checkout@v5
        with:
          repository: ${{ inputs.ggufpress || github.repository }}
          ref: ${{ inputs.ref }}
          path: .tool
          persist-credentials: false
      - uses: ./.tool/.github/actions/prepare
      # The gate tries each release in Ollama, if that is there.
      - uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: ollama
          create-args: ollama=*=cpu*
          condarc: "channels: [conda-forge]"
          init-shell: none
      - run: echo "$MAMBA_ROOT_PREFIX/envs/ollama/bin" >> "$GITHUB_PATH"
      - run: make -C .tool install-reference
      # Builds lie outside the workspace, which each checkout wipes, so that a rerun can resume from them.
      # The gate's scratch files are as large as its memory, so that gets a third of the disk at most.
      - env:
          GITHUB_TOKEN: ${{ github.token }} # For fetching a recipe's runtime.
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
          RECIPE: ${{ matrix.recipe }}
          SOURCE: ${{ matrix.source }}
        run: |
          builds=$HOME/.cache/ggufpress-builds/$GITHUB_REPOSITORY
          mkdir -p "$builds"
          disk=$(( $(df -Pk "$builds" | awk 'NR == 2 {print $4}') * 950 ))
          memory=$(( $(awk '/MemTotal/ {print $2}' /proc/meminfo) * 750 ))
          .tool/.venv/bin/ggufpress republish --max-disk "$disk" --memory "$(( memory < disk / 3 ? memory : disk / 3 ))" \
            --out "$builds" --only="$SOURCE" -- "$RECIPE" | sed 's/^/    /' | tee -a "$GITHUB_STEP_SUMMARY"
