# This workflow is linted by .ci/run. It has never been run.
name: test
on: [push, pull_request]
permissions:
  contents: read

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, macos-15, windows-2025]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
      - uses: PyO3/maturin-action@v1
        with:
          args: --release --out dist
          manylinux: auto
          rust-toolchain: "1.95"
      - name: Install the wheel
        env:
          UV_TOOL_BIN_DIR: ${{ runner.temp }}/bin
        run: uv tool install dist/*.whl
      - name: Test it against real chromadb
        env:
          PALACEFS: ${{ runner.temp }}/bin/palacefs${{ runner.os == 'Windows' && '.exe' || '' }}
          # On Linux, `tests/run --systemd` tests the service.
          PALACEFS_TEST_SERVICE: ${{ runner.os != 'Linux' && '1' || '' }}
        run: uvx --python 3.11 --with chromadb==1.5.9 pytest==9.2.0 -c tests/portable/pytest.ini tests/portable
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.os }}
          path: dist

  mount:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: rustup toolchain install 1.95 --profile minimal && rustup default 1.95
      - run: tests/run
