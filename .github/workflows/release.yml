# Keeps every recipe that has a destination published. A dispatch's payload is never read.
# GitHub stops the schedule of a public repository after 60 days without activity.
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

jobs:
  release:
    uses: ./.github/workflows/publish.yml
    with:
      recipe: ${{ inputs.recipe }}
    secrets:
      HF_TOKEN: ${{ secrets.HF_TOKEN }}
