project(
  'unquant',
  'cpp',
  version: '0.2.0',
  license: 'Apache-2.0',
  meson_version: '>=1.0.0',
  default_options: [
    'cpp_std=c++20',
    'buildtype=release',
    'b_ndebug=if-release',
    'warning_level=2',
    # A full build then takes a quarter of the time. With -Dunity=off, a small edit builds sooner.
    'unity=on',
    'unity_size=36',
  ],
)

cpp = meson.get_compiler('cpp')
nvcc = find_program('nvcc', '/usr/local/cuda/bin/nvcc', required: get_option('cuda'))
has_cuda = nvcc.found()

add_project_arguments(
  # A fused multiply-add rounds once where the formats round twice.
  '-ffp-contract=off',
  '-Wpedantic',
  '-Wshadow',
  '-DUNQUANT_VERSION="@0@"'.format(meson.project_version()),
  language: 'cpp',
)

threads = dependency('threads')
crypto = dependency('libcrypto', include_type: 'system')
curl = dependency('libcurl', version: '>=7.87', include_type: 'system')
fmt = dependency('fmt', include_type: 'system')
highway = dependency('libhwy', include_type: 'system')
pcre2 = dependency('libpcre2-8', include_type: 'system')
simdjson = dependency('simdjson', include_type: 'system')
xxhash = dependency('libxxhash', include_type: 'system')
zlib = dependency('zlib', include_type: 'system')
cli11 = dependency('CLI11', include_type: 'system')
spdlog = dependency('spdlog', include_type: 'system')

subdir('src')
subdir('tools/unquant')

# Declared here so that it is built as build/unquant.
unquant = executable(
  'unquant',
  program_sources,
  # Last, so that the linker takes shared templates from the optimised code.
  link_with: settings,
  dependencies: [library, cuda_runtime, spdlog, declare_dependency(link_with: flag_parser)],
  install: true,
)

subdir('tools/module')
subdir('tools/manuals')
subdir('tools/bench')
if not get_option('tests').disabled()
  subdir('test')
endif
