#!/usr/bin/env bash
# Installs what is missing, then runs pytest with these arguments. PYTHON picks the interpreter.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

python=$("${PYTHON:-python3}" "$root/scripts/install.py" test)
cd "$root"
exec "$python" -m pytest "$@"
