name: Tests and wheels

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  source:
    name: Lint and test the source
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install nvcc, for the checks of the GPU code that need no card
        run: |
          cuda=$(scripts/install_nvcc.sh "$RUNNER_TEMP/nvcc")
          echo "$cuda/bin" >> "$GITHUB_PATH"
      - run: .ci/run
        env:
          PIP_NO_CACHE_DIR: "1"

  wheel:
    name: Build the wheel and the sdist
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - run: pipx run build --sdist
      - run: pipx run "cibuildwheel>=3,<4" --output-dir dist
      # A kernel that fails to compile is only left out, which a published wheel must not hide.
      - run: test "$(unzip -Z1 dist/*.whl 'tadema_kernels/*.abi3.so' | wc -l)" = 2
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist

  versions:
    name: The wheel on Python ${{ matrix.python }}, ${{ matrix.torch }}
    needs: wheel
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.10", torch: "torch==2.11.*", tests: tests/kernels tests/ema }
          - { python: "3.12", torch: "torch==2.11.*", tests: tests }
          - { python: "3.13", torch: torch, tests: tests }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      - run: pip install --no-cache-dir "${{ matrix.torch }}" "$(echo dist/*.whl)[dev]"
      - name: Test the installed package, with the sources out of the way
        run: |
          rm -r python tadema_kernels
          pytest -q -n 2 -m "not slow" --ignore tests/native/test_planted_faults.py ${{ matrix.tests }}
        env:
          OMP_WAIT_POLICY: passive
