#!/bin/sh
# Runs a recipe, netprobe, a command of `python -m harness`, or any other program.

# Run under tini, because PID 1 must reap orphans and ignores signals that it has no handler for.
# tini forwards signals only to its direct child, so the agent decides when its workers save.
if [ $$ -eq 1 ] && command -v tini >/dev/null; then
  exec tini -- "$0" "$@"
fi

[ $# -gt 0 ] || set -- --help
case $1 in
  run) shift; exec python -m harness.run "$@" ;;
  netprobe | harness) exec python -m "$@" ;;
  init | convert | status | stop | report | explain | export | compare | k8s | slurm) exec python -m harness "$@" ;;
  *.yaml | *.yml | *.json | -* | *=*) exec python -m harness.run "$@" ;;
  *) exec "$@" ;;
esac
