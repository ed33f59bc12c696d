#!/bin/sh
# Runs a command with the programs that the tests need. Downloads go to .tools/; only root installs system packages.
set -eu
tools=$PWD/.tools
mkdir -p "$tools"

# Without these, the tests of NVML, the systemd units, completion and `add` are skipped. Each is PROGRAM:PACKAGE.
missing=
for pair in ${TEST_PROGRAMS:-cc:gcc systemd-analyze:systemd zsh:zsh fish:fish sshd:openssh-server}; do
    PATH=$PATH:/usr/sbin command -v "${pair%:*}" >/dev/null || missing="$missing ${pair#*:}"
done
if [ -n "$missing" ] && [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
    # shellcheck disable=SC2086
    { apt-get -qq update && DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends $missing; } \
        >"$tools/apt.log" 2>&1 || echo "could not install$missing (see .tools/apt.log); their tests are skipped" >&2
elif [ -n "$missing" ]; then
    echo "not installed:$missing; their tests are skipped" >&2
fi

# The three-server tests need nats-server 2.15 (see tests/support/broker.py), and are skipped with an older one.
PATH=$tools/bin:$PATH:/usr/sbin
has_version() {
    [ -x "$1" ] && printf '%s\n%s\n' "$2" "$("$1" -v | sed 's/.*: v//')" | sort -VC
}
if [ -z "${TEST_NATS_SERVER_NEW:-}" ]; then
    has_version "$(command -v nats-server)" 2.15.0 || BENCHFLEET_HOME=$tools benchfleet install-nats --at-least 2.15 ||
        has_version "$(command -v nats-server)" 2.10.0 || BENCHFLEET_HOME=$tools benchfleet install-nats
    hash -r
    TEST_NATS_SERVER_NEW=$(command -v nats-server)
fi

# An existing NATS may be as old as Debian 12's 2.9.10. A few tests use that, where it is the distribution's package.
unpack_the_distributions() (
    mkdir -p "$tools/old" && cd "$tools/old" && apt-get download nats-server && dpkg -x nats-server_*.deb root &&
        mv root/usr/*bin/nats-server . && rm -r root nats-server_*.deb
)
if [ -z "${TEST_NATS_SERVER_OLD:-}" ]; then
    TEST_NATS_SERVER_OLD=$tools/old/nats-server
    [ -x "$TEST_NATS_SERVER_OLD" ] || unpack_the_distributions >"$tools/old-nats.log" 2>&1 ||
        echo "no nats-server 2.9 (set TEST_NATS_SERVER_OLD); its tests are skipped" >&2
fi

# The JavaScript example's packages. Its tests are skipped without them.
if ! cmp -s examples/javascript/package.json "$tools/javascript/installed.json"; then
    (
        mkdir -p "$tools/javascript" && cp examples/javascript/package.json "$tools/javascript" &&
            cd "$tools/javascript" && npm install --ignore-scripts --no-package-lock --no-audit --no-fund &&
            cp package.json installed.json
    ) >"$tools/npm.log" 2>&1 || echo "npm install failed (see .tools/npm.log); the JavaScript tests are skipped" >&2
fi
export TEST_NATS_SERVER_NEW TEST_NATS_SERVER_OLD
exec "$@"
