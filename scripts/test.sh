#!/bin/sh
# Install pmjax into a virtual environment and run the tests. Arguments go to pytest.
set -eu
cd "$(dirname "$0")/.."
venv=${VENV:-.venv}
"${PYTHON:-python3.14}" -m venv "$venv"
"$venv/bin/pip" install --quiet --editable '.[test]'
"$venv/bin/pytest" --numprocesses auto --maxprocesses 4 --dist worksteal --quiet "$@"
