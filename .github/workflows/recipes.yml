# Builds the recipes that a pull request adds or changes. It has no secrets, and publishes nothing.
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
  build:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 2
          persist-credentials: false
      - uses: ./.github/actions/prepare
      - run: make install-reference
      # The checkout is the pull request's merge commit, whose first parent is the base.
      - run: |
          status=0
          git diff -z --name-only --diff-filter=d HEAD^ HEAD -- 'recipes/*.toml' > changed
          while IFS= read -r -d '' recipe; do
            .venv/bin/ggufpress build -- "$recipe" | sed 's/^/    /' | tee -a "$GITHUB_STEP_SUMMARY" || status=1
          done < changed
          exit "$status"
