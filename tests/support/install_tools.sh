#!/bin/sh
# Set up the programs that the tests need beside nats-server, from Debian. No service is started.
#
# Prometheus is only unpacked, into .tools, since installing its package would start it. The others
# need their libraries in place: root gets them installed, and anyone else is told the command.
set -eu
bin=$(cd "$(dirname "$0")/../.." && pwd)/.tools/bin
PATH=$PATH:$bin

has() {
    for program; do command -v "$program" >/dev/null && return; done
    return 1
}

install=""
has chromium chromium-browser google-chrome || install="$install chromium fonts-dejavu-core"
has systemd-analyze || install="$install systemd"
has node || install="$install nodejs"
# better-sqlite3 is compiled where its prebuilt binary cannot be fetched.
has npm || install="$install npm libnode-dev"
has g++ || install="$install g++"
unpack=""
{ has prometheus && has promtool; } || unpack=prometheus
[ -n "$install$unpack" ] || exit 0

if ! has apt-get; then
    echo "The tests need these on PATH (by their Debian names):$install $unpack" >&2
    exit 1
fi

if [ -n "$unpack" ]; then
    echo "Unpacking Prometheus into .tools" >&2
    state=$(mktemp -d)
    trap 'rm -rf "$state"' EXIT
    mkdir -p "$state/lists/partial" "$state/cache/archives/partial" "$bin"
    # A private copy of the package lists needs no root.
    set -- -qq -o Dir::State::Lists="$state/lists" -o Dir::Cache="$state/cache" \
        -o APT::Sandbox::User="$(id -un)" -o Debug::NoLocking=true -o Acquire::Retries=3
    apt-get "$@" update
    # After Debian 12, promtool is a package of its own.
    if apt-cache "$@" show promtool 2>/dev/null | grep -q '^Package:'; then
        set -- "$@" download prometheus promtool
    else
        set -- "$@" download prometheus
    fi
    (cd "$state" && apt-get "$@")
    for package in "$state"/*.deb; do dpkg -x "$package" "$state/root"; done
    mv "$state/root/usr/bin/prometheus" "$state/root/usr/bin/promtool" "$bin"
fi

[ -n "$install" ] || exit 0
if [ "$(id -u)" != 0 ]; then
    echo "The tests need more programs. Install them with:" >&2
    echo "    sudo apt-get install --no-install-recommends$install" >&2
    exit 1
fi
echo "Installing$install" >&2
apt-get -qq update
# shellcheck disable=SC2086
DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends $install >/dev/null
