#!/bin/sh
# Installs the harness, Paddle and an engine into a virtualenv that also sees the base image's packages.
set -eu
source=$(dirname "$0")/..
home=/opt/fleet-harness
export PIP_NO_CACHE_DIR=1

# Try `python` first: in an Ubuntu 20.04 base image, `python3` may be the system's 3.8.
for python in python python3 ""; do
  [ -n "$python" ] || { echo "error: the base image needs Python 3.10 or later, with pip" >&2; exit 1; }
  "$python" -c 'import sys, pip; sys.exit(sys.version_info < (3, 10))' 2>/dev/null && break
done
"$python" -m venv --system-site-packages --without-pip "$home"
install -m 755 "$source/docker/entrypoint.sh" "$home/bin/entrypoint"
pip_install() { "$home/bin/python" -m pip install --progress-bar off --no-warn-script-location "$@"; }

if [ -n "${WHEELHOUSE:-}" ]; then
  pip_install --no-index --find-links "$source/$WHEELHOUSE" -r "$source/$WHEELHOUSE/requirements.txt"
else
  # Install Paddle separately, so that neither index can supply a package that should come from the other.
  case ",$EXTRAS," in
    *,xpu,*) [ -z "$PADDLE_XPU" ] || pip_install --no-deps --index-url "$PADDLE_INDEX" "$PADDLE_XPU" ;;
  esac
  copy=$(mktemp -d) # build from a copy, because setuptools writes into the source folder
  (cd "$source" && cp -R setup.cfg pyproject.toml README.md harness netprobe recipes "$copy")
  pip_install "$copy${EXTRAS:+[$EXTRAS]}"
  rm -rf "$copy"
fi
"$home/bin/python" -m harness --version
