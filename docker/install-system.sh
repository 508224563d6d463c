#!/bin/sh
# Installs the Debian or Ubuntu packages that the base image lacks.
# Tools that it already has are not installed again, so that a vendor's RDMA libraries are not replaced.
set -eu
[ "$SYSTEM_PACKAGES" = yes ] || exit 0

has() { command -v "$1" >/dev/null; }

set --
has tini || set -- "$@" tini
has ip || set -- "$@" iproute2
has ibv_rc_pingpong || set -- "$@" ibverbs-utils ibverbs-providers
has ib_write_bw || set -- "$@" perftest
has python || has python3 || set -- "$@" python3 python3-pip ca-certificates
ldconfig -p | grep -q libgomp.so.1 || set -- "$@" libgomp1
[ $# -gt 0 ] || exit 0

if [ -n "${APT_MIRROR:-}" ]; then
  find /etc/apt \( -name '*.list' -o -name '*.sources' \) \
    -exec sed -E -i "s#https?://[^/ ]+/(ubuntu|debian)#${APT_MIRROR%/}/\1#" {} +
fi
apt-get update -q
DEBIAN_FRONTEND=noninteractive apt-get install -q -y --no-install-recommends "$@"
apt-get clean
rm -rf /var/lib/apt/lists/*
