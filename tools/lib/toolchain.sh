# Finds or installs the compiler and the libraries: the system's if it has them or apt can add
# them, else conda-forge's in build/conda. UNQUANT_DEPS=system|conda makes the choice.
# shellcheck shell=bash

# shellcheck source=tools/lib/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

conda_prefix=$root/build/conda

# Left free, the solver pairs the newest fmt with a spdlog too old to compile against it.
conda_packages=(
  cxx-compiler meson ninja pkg-config catch2 cli11 fmt libcurl libhwy openssl pcre2 simdjson
  'spdlog>=1.14' xxhash zlib
)

# PKG_CONFIG_NAME:APT_PACKAGE. Only the tests need the last.
needed_libraries=(
  CLI11:libcli11-dev fmt:libfmt-dev libhwy:libhwy-dev simdjson:libsimdjson-dev spdlog:libspdlog-dev
  libcurl:libcurl4-openssl-dev libcrypto:libssl-dev libpcre2-8:libpcre2-dev
  libxxhash:libxxhash-dev catch2:catch2
)

# Prints the apt packages that would supply what the system lacks.
missing_packages() {
  local pair
  for pair in "${CXX:-c++}:g++" meson:meson ninja:ninja-build pkg-config:pkg-config; do
    have "${pair%%[ :]*}" || echo "${pair##*:}"
  done
  for pair in "${needed_libraries[@]}"; do
    pkg-config --exists "${pair%:*}" 2>/dev/null || echo "${pair#*:}"
  done
}

use_system() {
  local missing
  mapfile -t missing < <(missing_packages)
  ((${#missing[@]} == 0)) || apt_install "${missing[@]}" || return
  # A distribution whose Meson predates 1.0 has libraries that are too old as well.
  [[ -f $root/build/build.ninja || $(meson --version) != 0.* ]]
}

create_conda_environment() {
  local installer
  for installer in micromamba mamba conda; do
    have "$installer" || continue
    say "installing a compiler and libraries from conda-forge into $conda_prefix"
    rm -rf "$conda_prefix"
    "$installer" create --quiet --yes --prefix "$conda_prefix" \
      --override-channels --channel conda-forge "${conda_packages[@]}" >&2 ||
      die "$installer could not make the environment"
    echo "${conda_packages[*]}" >"$conda_prefix/.complete"
    return
  done
  die "the conda-forge route needs micromamba, mamba or conda on PATH; none of them needs root"
}

use_conda() {
  grep -qsxF "${conda_packages[*]}" "$conda_prefix/.complete" || create_conda_environment
  export PATH=$conda_prefix/bin:$PATH CXX=$conda_prefix/bin/g++
  export PKG_CONFIG_LIBDIR=$conda_prefix/lib/pkgconfig:$conda_prefix/share/pkgconfig
  export UNQUANT_DEPS=conda
}

# Puts a working toolchain in the environment, and its name in $UNQUANT_DEPS.
use_toolchain() {
  case ${UNQUANT_DEPS:-} in
    conda) use_conda ;;
    system) use_system || die "needs Meson 1.0 or later, and: $(missing_packages | xargs)" ;;
    '')
      if [[ ! -f $conda_prefix/.complete ]] && use_system; then
        export UNQUANT_DEPS=system
      else
        use_conda
      fi
      ;;
    *) die "UNQUANT_DEPS is '$UNQUANT_DEPS'; it can be system or conda" ;;
  esac
}
