# This workflow has never run. `bash .ci/run` is what a change must pass.
name: test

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
        os: [ubuntu-24.04, ubuntu-24.04-arm, windows-2025, windows-11-arm, macos-15-intel, macos-15]
        include:
          - os: macos-15
            extras: ",mlx"
    runs-on: ${{ matrix.os }}
    # Some dependencies may have no wheel for these two.
    continue-on-error: ${{ matrix.os == 'windows-11-arm' || matrix.os == 'macos-15-intel' }}
    timeout-minutes: 60
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install
        run: >
          python -m pip install --constraint constraints.txt '.[parquet,test-base${{ matrix.extras }}]'
          anthropic cryptography jsonschema ollama pandas pytest-xdist
      - run: python -m shoal doctor
      - name: Test the kernels, the engine, jobs and the server
        run: python -m pytest -q --numprocesses auto --dist loadfile @.ci/portable-tests tests/backends/test_conformance.py

  everything:
    runs-on: ubuntu-24.04
    container:
      image: python:3.11-bookworm
      options: --privileged # the cluster tests make network namespaces
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: bash .ci/run
