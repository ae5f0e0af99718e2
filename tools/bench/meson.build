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
