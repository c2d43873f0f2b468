name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  make:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.11", target: ci-oldest }
          - { python: "3.12", target: ci-newest }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: mamba-org/setup-micromamba@v2 # for llama.cpp
        if: matrix.target == 'ci-oldest'
        with:
          init-shell: none
      - run: make --keep-going tpu-compiler ${{ matrix.target }} PYTHON=python
