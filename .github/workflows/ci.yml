name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  nox:
    name: ${{ matrix.sessions || 'default sessions' }}
    runs-on: ubuntu-latest
    timeout-minutes: 20
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.11", sessions: "" }
          - { python: "3.12", sessions: "pythons-3.12" }
          - { python: "3.13", sessions: "pythons-3.13" }
          - { python: "3.14", sessions: "pythons-3.14" }
          - { python: "3.14t", sessions: "free_threaded" }
          - { python: "3.11", sessions: "lowest" }
          - { python: "3.13", sessions: "docs,installs" }
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
          fetch-depth: 0 # `installs` installs from this repository, which a shallow clone cannot serve.
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: .ci/run
        env:
          NOXSESSION: ${{ matrix.sessions }}
