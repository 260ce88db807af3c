#!/bin/sh
# Unpack Debian's nats-server from one suite into a folder: no root, no service started.
#
#   install_nats.sh SUITE DESTINATION
#
# The mirror is the one that this machine's apt uses, and apt checks the archive's signatures.
set -eu
suite=$1
destination=$2

give_up() {
    echo "Cannot unpack nats-server from Debian's $suite suite: $1." >&2
    case $(uname -s) in
        Darwin) echo "Install it with: brew install nats-server" >&2 ;;
        *) echo "Download it from https://github.com/nats-io/nats-server/releases" >&2 ;;
    esac
    echo "Then put it on PATH, or name it in NATS_SERVER." >&2
    exit 1
}

command -v apt-get >/dev/null || give_up "this machine has no apt"
keyring=/usr/share/keyrings/debian-archive-keyring.gpg
[ -r "$keyring" ] || give_up "this machine has no Debian archive keyring"
# shellcheck disable=SC2016
mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' 'Component: main' |
    grep -E '/debian/?$|debian\.list/?$' | head -n 1) || true
[ -n "$mirror" ] || give_up "apt is configured with no Debian mirror"

state=$(mktemp -d)
trap 'rm -rf "$state"' EXIT
mkdir -p "$state/lists/partial" "$state/cache/archives/partial" "$state/parts"
: >"$state/status"
echo "deb [signed-by=$keyring] $mirror $suite main" >"$state/sources.list"

private_apt() {
    apt-get -qq \
        -o Dir::Etc::SourceList="$state/sources.list" -o Dir::Etc::SourceParts="$state/parts" \
        -o Dir::State::Lists="$state/lists" -o Dir::State::Status="$state/status" \
        -o Dir::Cache="$state/cache" -o APT::Sandbox::User="$(id -un)" \
        -o Acquire::Languages=none -o Acquire::Retries=3 -o Debug::NoLocking=true "$@"
}

echo "Unpacking nats-server from Debian $suite" >&2
private_apt update --error-on=any || give_up "its package list could not be fetched"
(cd "$state" && private_apt download nats-server) || give_up "the package could not be fetched"
dpkg -x "$state"/nats-server_*.deb "$state/root"
mkdir -p "$(dirname "$destination")"
mv "$(find "$state/root" -type f -name nats-server -perm -u+x | head -n 1)" "$destination"
