name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  make:
    name: ${{ matrix.target }}, ${{ matrix.os }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-latest, target: demo test }
          - { os: ubuntu-24.04-arm, target: demo test }
          - { os: macos-latest, target: demo test }
          - { os: windows-latest, target: demo test }
          - { os: ubuntu-latest, target: docs }
    env:
      PIP_NO_CACHE_DIR: "1" # PyTorch's wheels for Linux take several gigabytes
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - if: runner.os == 'Windows'
        run: choco install make --no-progress
      - run: make PYTHON=python ${{ matrix.target }}
