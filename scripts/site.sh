#!/bin/sh
# Build the manual and the API reference into site/. Any warning is an error.
set -eu
cd "$(dirname "$0")/.."
venv=${VENV:-.venv}
"${PYTHON:-python3.14}" -m venv "$venv"
"$venv/bin/pip" install --quiet --editable '.[docs]'
"$venv/bin/sphinx-build" --quiet --fail-on-warning --fresh-env --conf-dir docs . site
