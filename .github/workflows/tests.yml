name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  tests:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.15"
      - uses: actions/cache@v6
        with:
          path: ~/.cache/huggingface/hub
          # .ci/run selects the weights to download.
          key: huggingface-${{ hashFiles('.ci/run') }}
          restore-keys: huggingface-
      - run: bash .ci/run
