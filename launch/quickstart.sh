#!/usr/bin/env bash
# Installs cegrpo and runs the quickstart in runs/quickstart. Further flags go to `cegrpo run`.
set -euo pipefail
source "$(dirname "$0")/env.sh"
exec cegrpo run --config=quickstart --workdir="$ROOT/runs/quickstart" "$@"
