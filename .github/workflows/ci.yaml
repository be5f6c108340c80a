# The README's commands, on a stock runner, as a user who is not root.
name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1" # Advisories appear without a commit.

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: true

env:
  RUSTUP_TOOLCHAIN: "1.95"

jobs:
  make:
    strategy:
      fail-fast: false
      matrix:
        target: [demo, test, lint]
    runs-on: ubuntu-24.04
    timeout-minutes: 75
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile default --no-self-update
      - run: make ${{ matrix.target }}
      - uses: actions/upload-artifact@v7
        if: failure()
        with:
          name: logs-${{ matrix.target }}
          path: dist/test-logs
          if-no-files-found: ignore

  advisories:
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --no-self-update
      - run: tests/cluster/cluster lint_tools
      - run: tests/cluster/cluster tool cargo deny --locked check advisories
