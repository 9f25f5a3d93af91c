#!/usr/bin/env bash
# Installs what is missing, then runs `python -m csr_attention` with these arguments. PYTHON picks the interpreter.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

python=$("${PYTHON:-python3}" "$root/scripts/install.py" run)
PYTHONPATH="$root${PYTHONPATH:+:$PYTHONPATH}" exec "$python" -m csr_attention "$@"
