#!/bin/sh
# Two simulated 8-GPU hosts, in a private cluster that is thrown away afterwards.
set -eu
cd "$(dirname "$0")"
unset BENCHFLEET_SERVER BENCHFLEET_CREDS
BENCHFLEET_HOME=$(mktemp -d)
export BENCHFLEET_HOME
trap 'benchfleet down >/dev/null 2>&1; rm -rf "$BENCHFLEET_HOME"' EXIT
trap 'exit 130' INT TERM

show() {
    printf '\n$ %s\n' "$*"
    "$@"
}

PATH=$PATH:/usr/sbin
command -v nats-server >/dev/null || show benchfleet install-nats
show benchfleet up --simulate nvswitch-8 --simulate mesh-8
show benchfleet nodes
show benchfleet run sweep.toml
show benchfleet why 2
