# Source this to enter the checkout's virtual environment, which it creates and fills when that is needed.
#
#   PYTHON   the interpreter to build it with, 3.11 or later (default: python3)
#   VENV     where it lives (default: .venv in the checkout)

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
PYTHON=${PYTHON:-python3}
VENV=${VENV:-$ROOT/.venv}

if [ ! -x "$VENV/bin/pip" ]; then
  "$PYTHON" -c 'import sys; sys.exit(sys.version_info < (3, 11) and "cegrpo needs Python 3.11 or later: set PYTHON")'
  "$PYTHON" -m venv "$VENV"
fi
source "$VENV/bin/activate"

wanted=$(cat "$ROOT/requirements.txt" "$ROOT/pyproject.toml" | cksum)
if [ "$(cat "$VENV/installed" 2>/dev/null)" != "$wanted" ]; then
  echo "Installing into $VENV" >&2
  # Compiling every module would take minutes, and most are never imported.
  pip install --quiet --no-compile --requirement "$ROOT/requirements.txt" --editable "$ROOT"
  echo "$wanted" >"$VENV/installed"
fi
