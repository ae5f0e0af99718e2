library_sources += files(
  'cpu/cpu_decoder.cpp',
  'cuda/cuda_decoder.cpp',
  'cuda/gpu.cpp',
  'preconditions.cpp',
  'reference/reference.cpp',
  'samples.cpp',
)
simd_sources += files('cpu/simd.cpp')
subdir('blocks')
