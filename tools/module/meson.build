# The library under the Python module. It shows only its C interface, so that it can share a process
# with other builds of the libraries that it uses.
module_flags = ['-Wl,--exclude-libs,ALL']
if get_option('portable')
  module_flags += ['-static-libstdc++', '-static-libgcc']
endif

python_library = shared_library(
  'unquant',
  'interface.cpp',
  include_directories: include_directories('../unquant'),
  link_with: settings,
  dependencies: [library, no_cuda_runtime],
  gnu_symbol_visibility: 'hidden',
  link_args: module_flags,
  install: get_option('portable'),
  install_dir: 'lib/unquant',
)
