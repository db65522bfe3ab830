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

  cross:
    name: The CPU kernel for Arm and Windows, and with Clang
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: |
          sudo apt-get update
          sudo apt-get install -y --no-install-recommends clang lld libc++-dev libc++abi-dev \
            g++-aarch64-linux-gnu qemu-user g++-mingw-w64-x86-64-posix wine wine64
      - run: make test-cross
        env:
          PIP_NO_CACHE_DIR: "1"

  sdist:
    name: Build the sdist
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v4
      - run: pipx run build --sdist
      - uses: actions/upload-artifact@v4
        with:
          name: sdist
          path: dist

  wheel:
    name: Build and test the wheel on ${{ matrix.os }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        # Linux gets the CUDA kernel too. On Windows, AVX2 shows that clang-cl did the build.
        include:
          - { os: ubuntu-24.04, binaries: 2, least-isa: 1 }
          - { os: ubuntu-24.04-arm, binaries: 2, least-isa: 0 }
          - { os: macos-15, binaries: 1, least-isa: 0 }
          - { os: windows-2025, binaries: 1, least-isa: 1 }
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pipx run "cibuildwheel>=3,<4" --output-dir dist
      # A kernel that fails to compile is only left out, which a published wheel must not hide.
      - run: test "$(python -m zipfile -l dist/*.whl | grep -cE '^tadema_kernels/\S+\.(so|pyd) ')" = ${{ matrix.binaries }}
      - run: pip install --no-cache-dir dist/*.whl hypothesis numpy pytest
      - name: Test the installed CPU kernel, with the sources out of the way
        run: |
          rm -r python tadema_kernels
          python -c "from tadema_kernels import _native as n; assert n.THREADED and n.BEST_ISA >= ${{ matrix.least-isa }}"
          pytest -q -m "not slow and not gpu" -k "not triton" tests/optim/test_optimizer_parity.py \
            tests/kernels/test_{parity,rounding,layouts,unaligned}.py
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.os }}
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
          name: wheel-ubuntu-24.04
          path: dist
      - run: pip install --no-cache-dir "${{ matrix.torch }}" "$(echo dist/*.whl)[dev]"
      - name: Test the installed package, with the sources out of the way
        run: |
          rm -r python tadema_kernels
          pytest -q -n 2 -m "not slow" --ignore tests/native/test_planted_faults.py ${{ matrix.tests }}
        env:
          OMP_WAIT_POLICY: passive
