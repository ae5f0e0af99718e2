executable(
  'copy-floor',
  'copy_floor.cpp',
  dependencies: [threads, cli11],
  build_by_default: false,
)
executable(
  'kernel-rates',
  'kernel_rates.cpp',
  dependencies: [library, cuda_runtime],
  build_by_default: false,
)
executable(
  'block-rates',
  'block_rates.cpp',
  dependencies: [library, cuda_runtime, cpp.find_library('dl', required: false)],
  build_by_default: false,
)
shared_module(
  'lock-times',
  'lock_times.cpp',
  dependencies: [threads, cpp.find_library('dl', required: false)],
  build_by_default: false,
)
