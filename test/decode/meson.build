# The same cases serve several programs, so they are compiled once.
decode_needs = [library, catch]
kernel_cases = static_library(
  'kernel_cases',
  'kernel_test.cpp',
  'owned_slice.cpp',
  dependencies: decode_needs,
)
cuda_cases = static_library(
  'cuda_cases',
  'conversion.cpp',
  'conversion_test.cpp',
  'cuda_kernels.cpp',
  'pipeline_test.cpp',
  'workload.cpp',
  dependencies: decode_needs,
)

test(
  'cpu kernels',
  executable(
    'cpu-kernel-test',
    'floats_test.cpp',
    'redo_test.cpp',
    'reference_test.cpp',
    'simd_kernels.cpp',
    link_whole: kernel_cases,
    dependencies: [decode_needs, cuda_runtime],
  ),
  suite: ['decode', 'simd'],
  timeout: 600,
)

test(
  'cuda on the host',
  executable(
    'cuda-host-test',
    'device_choice_test.cpp',
    'dispatch_test.cpp',
    'failure_test.cpp',
    'fake_driver.cpp',
    'host_launch.cpp',
    # The kernels load and store through whatever type is widest, as CUDA code does.
    cpp_args: '-fno-strict-aliasing',
    link_whole: [kernel_cases, cuda_cases],
    dependencies: decode_needs,
  ),
  suite: 'decode',
  timeout: 600,
  workdir: meson.project_source_root(),
)

# Counts as skipped where there is no GPU.
test(
  'cuda on a gpu',
  executable(
    'cuda-device-test',
    link_whole: [kernel_cases, cuda_cases],
    dependencies: [decode_needs, cuda_runtime],
  ),
  suite: 'decode',
  timeout: 600,
  workdir: meson.project_source_root(),
)

if has_cuda
  executable(
    'kernel-bench',
    compile_cuda.process(meson.project_source_root() / 'tools/gpu/kernel_bench.cu'),
    dependencies: [library, cuda_runtime],
  )
endif
