name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
        python: ["3.11", "3.14"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false

      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
          cache: pip
          cache-dependency-path: constraints.txt

      - name: Install retrylab
        run: python -m pip install -c constraints.txt -e ".[frameworks,embeddings,dev]"

      # CI=false skips the tests that need a program that the runner lacks.
      - name: Run all tests
        if: runner.os == 'Linux'
        run: |
          sudo apt-get update -qq
          sudo apt-get install -qq redis-server
          CI=false python -m pytest -q -n auto

      - name: Run the solutions, the lessons and the tests that depend on the operating system
        if: runner.os != 'Linux'
        run: CI=false python -m pytest -q -n auto @.ci/portability.txt
