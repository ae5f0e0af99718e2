library_sources += files('blocks.cpp')
simd_sources += files('kernels.cpp')
