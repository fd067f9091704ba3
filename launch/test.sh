#!/usr/bin/env bash
# Installs cegrpo and runs the tests. Further arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/env.sh"
cd "$ROOT"
unset PYTHONDONTWRITEBYTECODE # The tests start many interpreters.
# In the order collected, the longest file starts first.
exec pytest --numprocesses=2 --dist=loadfile --no-loadscope-reorder "$@"
