#!/bin/sh
# Runs a command with the programs that the tests need. Downloads go to .tools/; only root installs system packages.
set -eu
tools=$PWD/.tools
mkdir -p "$tools"

# Without these, the tests of NVML, the web pages, the systemd units and shell completion are skipped.
missing=
for pair in cc:gcc chromium:chromium systemd-analyze:systemd zsh:zsh fish:fish; do
    command -v "${pair%:*}" >/dev/null || missing="$missing ${pair#*:}"
done
if [ -n "$missing" ] && [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
    # shellcheck disable=SC2086
    { apt-get -qq update && DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends $missing; } \
        >"$tools/apt.log" 2>&1 || echo "could not install$missing (see .tools/apt.log); their tests are skipped" >&2
elif [ -n "$missing" ]; then
    echo "not installed:$missing; their tests are skipped" >&2
fi

PATH=$PATH:/usr/sbin:$tools/bin
command -v nats-server >/dev/null || BENCHFLEET_HOME=$tools benchfleet install-nats

# The three-server tests need nats-server 2.15 (see tests/support/broker.py). Debian 14's package runs on 12 too.
is_new_enough() {
    [ -x "$1" ] && printf '2.15.0\n%s\n' "$("$1" -v | sed 's/.*: v//')" | sort -VC
}
fetch_from_debian_14() (
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | head -n 1)
    [ -n "$mirror" ] || exit 1
    work=$(mktemp -d)
    trap 'rm -rf "$work"' EXIT
    cd "$work" && mkdir -p lists/partial cache parts
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror forky main" >sources.list
    set -- -qq -o Dir::Etc::SourceList="$work/sources.list" -o Dir::Etc::SourceParts="$work/parts" \
        -o Dir::State::Lists="$work/lists" -o Dir::Cache="$work/cache" -o Acquire::Languages=none
    apt-get "$@" update && apt-get "$@" download nats-server && dpkg -x nats-server_*.deb root &&
        install -D root/usr/*bin/nats-server "$tools/new/nats-server" && is_new_enough "$tools/new/nats-server"
)
if [ -z "${TEST_NATS_SERVER_NEW:-}" ]; then
    if is_new_enough "$(command -v nats-server)"; then
        TEST_NATS_SERVER_NEW=$(command -v nats-server)
    elif is_new_enough "$tools/new/nats-server" || fetch_from_debian_14 >"$tools/new-nats.log" 2>&1; then
        TEST_NATS_SERVER_NEW=$tools/new/nats-server
    else
        echo "no nats-server 2.15 or later (set TEST_NATS_SERVER_NEW); the three-server tests are skipped" >&2
    fi
fi
export TEST_NATS_SERVER_NEW
exec "$@"
