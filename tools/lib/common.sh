# What the scripts in tools/ share. Source it; it sets $root to the top of the checkout.
# shellcheck shell=bash

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
export root

say() { printf '%s: %s\n' "${0##*/}" "$*" >&2; }

die() {
  say "$@"
  exit 3
}

have() { command -v "$1" >/dev/null; }

# Prints the comment at the top of the running script.
usage() { sed -n '2,/^[^#]/s/^# \?//p' "$0"; }

# Fails if there is no apt, or no way to become root.
apt_install() {
  local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=120)
  have apt-get || return
  if ((EUID == 0)); then
    say "installing with apt: $*"
  else
    have sudo || return
    say "about to install these with apt, through sudo: $*"
    apt=(sudo "${apt[@]}")
  fi
  # One unreachable source fails the update, though the others may have all that we need.
  "${apt[@]}" update >&2 || true
  "${apt[@]}" install -y --no-install-recommends "$@" >&2
}

# Prints the name of a program that installs from conda-forge, if there is one.
conda_installer() { type -P micromamba || type -P mamba || type -P conda; }

# Makes the environment PREFIX afresh. The other arguments say what goes into it.
conda_create() {
  rm -rf "$1"
  "$(conda_installer)" create --quiet --yes --prefix "$1" --override-channels --channel conda-forge "${@:2}" >&2
}

# Installs the missing ones among COMMAND[:APT_PACKAGE]...
need() {
  local tool missing=()
  for tool; do
    have "${tool%%:*}" || missing+=("${tool##*:}")
  done
  ((${#missing[@]} == 0)) || apt_install "${missing[@]}" || die "please install ${missing[*]}"
}
