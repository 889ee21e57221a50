# Keeps every recipe that has a destination published. Needs the secret HF_TOKEN.
# Names reach the shell only as quoted variables, and a dispatch's payload is never read.
name: Release

on:
  schedule:
    - cron: "17 */6 * * *"
  workflow_dispatch:
    inputs:
      recipe:
        description: One recipe's name. Leave it empty for all.
        type: string
  repository_dispatch:
    types: [model-released]

permissions:
  contents: read

concurrency:
  group: release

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
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: ./.github/actions/prepare
      - run: make install
      - id: watch
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
          RECIPE: ${{ inputs.recipe }}
        run: |
          status=0
          .venv/bin/ggufpress watch --json -- ${RECIPE:+"$RECIPE"} > watch.json || status=$?
          .venv/bin/python -m json.tool watch.json | sed 's/^/    /' >> "$GITHUB_STEP_SUMMARY"
          .venv/bin/python - >> "$GITHUB_OUTPUT" <<'PYTHON'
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
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.watch.outputs.stale) }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: ./.github/actions/prepare
      - run: make install-reference
      - env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
          RECIPE: ${{ matrix.recipe }}
          SOURCE: ${{ matrix.source }}
        run: |
          .venv/bin/ggufpress republish --only="$SOURCE" -- "$RECIPE" | sed 's/^/    /' | tee -a "$GITHUB_STEP_SUMMARY"
