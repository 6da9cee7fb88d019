name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  make:
    name: ${{ matrix.target }}, ${{ matrix.os }}, Python ${{ matrix.python }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-latest, python: "3.13", target: demo test }
          - { os: ubuntu-24.04-arm, python: "3.12", target: demo test }
          - { os: macos-latest, python: "3.13", target: demo test }
          - { os: macos-15-intel, python: "3.12", target: demo test }
          - { os: windows-latest, python: "3.13", target: demo test }
          - { os: ubuntu-latest, python: "3.11", target: test-lowest }
          - { os: ubuntu-latest, python: "3.13", target: docs }
    env:
      PIP_NO_CACHE_DIR: "1" # PyTorch's wheels for Linux take several gigabytes
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - if: runner.os == 'Windows'
        run: choco install make --no-progress
      - run: make PYTHON=python ${{ matrix.target }}
