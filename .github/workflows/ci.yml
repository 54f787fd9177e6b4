name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  nox:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        session: [lint, workflows, types, tests, stack_tests]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Make room for the torch releases and their images, and install the daemons
        if: endsWith(matrix.session, 'tests')
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup && sudo .ci/install
      - run: make setup
      - run: sudo --preserve-env env "PATH=$PATH" .venv/bin/nox -s ${{ matrix.session }} # The daemons need root.

  cases:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11" # uv downloads the other Pythons that the virtual GPU's stacks need.
      - name: Make room for the torch releases
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup
      - run: make cases ARGS="--out runs/all"
      - uses: ./.github/actions/publish
        if: always() && hashFiles('runs/all/report.md') != ''
        with:
          folder: runs/all
