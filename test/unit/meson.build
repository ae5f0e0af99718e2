# The folders here are those of src. Tests run once, so compiling them takes longer than running
# them: only the cases that go through millions of values are optimised.
needs = [library, catch]
unoptimised = ['optimization=0']
lightly_optimised = ['optimization=1']

# The same cases serve several programs, so they are compiled once.
kernel_cases = static_library(
  'kernel_cases',
  'kernels/cases.cpp',
  'kernels/owned_slice.cpp',
  dependencies: needs,
  override_options: lightly_optimised,
)

test(
  'unit',
  executable(
    'unit',
    'architecture/architecture.cpp',
    'base/json.cpp',
    'base/patterns.cpp',
    'base/text.cpp',
    'base/threads.cpp',
    'checkpoint/checkpoint.cpp',
    'checkpoint/config_edit.cpp',
    'checkpoint/file_names.cpp',
    'engine/batches.cpp',
    'formats/families.cpp',
    'kernels/block_encoders.cpp',
  'kernels/blocks.cpp',
    'kernels/comparison.cpp',
    'kernels/encode.cpp',
    'kernels/floats.cpp',
    'kernels/low_rank.cpp',
    'kernels/redo.cpp',
    'kernels/reference.cpp',
    'kernels/simd_kernels.cpp',
    'output/decision.cpp',
    'output/mount_decision.cpp',
    'storage/gathered_file.cpp',
    'storage/mapping.cpp',
    'tensor/output_tensor.cpp',
    'tensor/recipe.cpp',
    link_whole: kernel_cases,
    dependencies: [needs, cuda_runtime],
    override_options: unoptimised,
  ),
  suite: ['unit', 'simd'],
  timeout: 600,
)

cuda_cases = static_library(
  'cuda_cases',
  'kernels/cuda/conversion.cpp',
  'kernels/cuda/cuda_kernels.cpp',
  'kernels/cuda/pipeline.cpp',
  'kernels/cuda/whole_runs.cpp',
  'kernels/cuda/workload.cpp',
  dependencies: needs,
  override_options: unoptimised,
)
on_cuda = {'timeout': 600, 'workdir': meson.project_source_root()}

cuda_host = executable(
  'cuda-host-test',
  'kernels/cuda/device_choice.cpp',
  'kernels/cuda/dispatch.cpp',
  'kernels/cuda/failure.cpp',
  'kernels/cuda/fake_driver.cpp',
  'kernels/cuda/host_launch.cpp',
  # The kernels load and store through whatever type is widest, as CUDA code does.
  cpp_args: '-fno-strict-aliasing',
  link_whole: [kernel_cases, cuda_cases],
  dependencies: needs,
  override_options: lightly_optimised,
)
test('cuda on the host', cuda_host, args: '~[conversion]', suite: ['unit', 'cuda'], kwargs: on_cuda)
test(
  'whole runs on the host',
  cuda_host,
  args: '[conversion]',
  suite: ['unit', 'cuda', 'threads'],
  kwargs: on_cuda,
)

# Counts as skipped where there is no GPU.
test(
  'cuda on a gpu',
  executable(
    'cuda-device-test',
    link_whole: [kernel_cases, cuda_cases],
    dependencies: [needs, cuda_runtime],
  ),
  suite: ['unit', 'cuda'],
  kwargs: on_cuda,
)

if has_cuda
  executable(
    'kernel-bench',
    compile_cuda.process(meson.project_source_root() / 'tools/gpu/kernel_bench.cu'),
    dependencies: [library, cuda_runtime],
  )
endif
