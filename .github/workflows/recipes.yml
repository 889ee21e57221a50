# Builds the recipes that a pull request adds or changes, and publishes nothing.
# A pull request from a fork gets no secret, and a standard runner whatever its recipe says.
name: Recipes

on:
  pull_request:
    paths: ["recipes/*.toml"]

permissions:
  contents: read

concurrency:
  group: recipes-${{ github.ref }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash

jobs:
  find:
    runs-on: ubuntu-latest
    outputs:
      changed: ${{ steps.find.outputs.changed }}
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 2
          persist-credentials: false
      # The checkout is the pull request's merge commit, whose first parent is the base.
      - id: find
        run: |
          git diff -z --name-only --diff-filter=d HEAD^ HEAD -- 'recipes/*.toml' > changed
          python3 - >> "$GITHUB_OUTPUT" <<'PYTHON'
          import json, tomllib
          paths = open("changed").read().split("\0")[:-1]
          runners = [tomllib.loads(open(path, encoding="utf-8-sig").read()).get("runner", "ubuntu-latest") for path in paths]
          print("changed=" + json.dumps([{"path": path, "runner": runner} for path, runner in zip(paths, runners)]))
          PYTHON

  build:
    needs: find
    if: ${{ needs.find.outputs.changed != '[]' }}
    runs-on: ${{ github.event.pull_request.head.repo.fork && 'ubuntu-latest' || matrix.runner }}
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.find.outputs.changed) }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: ./.github/actions/prepare
      - run: make install-reference
      - env:
          HF_TOKEN: ${{ secrets.HF_READ_TOKEN }}
          RECIPE: ${{ matrix.path }}
        run: .venv/bin/ggufpress build -- "$RECIPE" | sed 's/^/    /' | tee -a "$GITHUB_STEP_SUMMARY"
