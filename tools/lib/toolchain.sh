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
  libxxhash:libxxhash-dev zlib:zlib1g-dev catch2:catch2
)

# One build with Clang serves the fuzzers, and the tests under ASan and UBSan. Relocating the
# sanitizers' tables would take a tenth of each short run, hence -no-pie.
# shellcheck disable=SC2034
asan_options=(
  -Dtests=enabled -Dfuzzers=true -Dcuda=disabled -Doptimization=1 -Db_ndebug=false -Db_lundef=false
  '-Db_sanitize=address,undefined'
  '-Dcpp_args=-gline-tables-only -fno-sanitize-recover=all' -Dcpp_link_args=-no-pie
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
  conda_installer >/dev/null ||
    die "the conda-forge route needs micromamba, mamba or conda on PATH; none of them needs root"
  say "installing a compiler and libraries from conda-forge into $conda_prefix"
  conda_create "$conda_prefix" "${conda_packages[@]}" || die "could not make the environment"
  echo "${conda_packages[*]}" >"$conda_prefix/.complete"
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

# This machine's GPU architectures, as "80,90", if nvcc knows them all; else nothing, for the default.
local_architectures() {
  local each found known
  found=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | tr -d . | sort -u) || return 0
  known=$(PATH=$PATH:/usr/local/cuda/bin nvcc --list-gpu-code 2>/dev/null) || return 0
  for each in $found; do
    grep -qx "sm_$each" <<<"$known" || return 0
  done
  paste -sd, <<<"$found"
}

# Prints the path of one of LLVM's programs, of this major version if apt can add that.
find_clang_tool() {
  local name=$1 version=$2 package=${3:-$1}
  have "$name-$version" || apt_install "$package-$version" || need "$name:$package"
  command -v "$name-$version" || command -v "$name"
}

# Prints the path of Clang, with the headers and runtimes of its sanitizers and of libFuzzer. Before
# version 16 it cannot parse all of C++20.
find_clang() {
  local clang
  clang=$(find_clang_tool clang++ 16 clang) || return
  compgen -G "$("$clang" -print-runtime-dir)/libclang_rt.fuzzer*" >/dev/null ||
    apt_install "libclang-rt-$("$clang" -dumpversion | cut -d. -f1)-dev" ||
    die "please install Clang's libFuzzer and sanitizer runtimes"
  echo "$clang"
}
