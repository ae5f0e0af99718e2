# Defines `cuda_runtime` and `no_cuda_runtime`, which each provide `cuda::open_runtime`.
no_cuda_runtime = declare_dependency(
  link_with: static_library('no_runtime', 'no_runtime.cpp', include_directories: source_root),
)
if not has_cuda
  cuda_runtime = no_cuda_runtime
  subdir_done()
endif

architectures = get_option('gpu_architectures')
if architectures.length() == 0
  known = run_command(nvcc, '--list-gpu-code', check: true).stdout().split()
  # Code for one of these also runs on the later GPUs of its generation.
  foreach architecture : ['75', '80', '90', '100', '110', '120']
    if 'sm_' + architecture in known
      architectures += architecture
    endif
  endforeach
endif

cuda_flags = ['-std=c++20', '-O3', '--fmad=false', '--expt-relaxed-constexpr', '--threads=2']
cuda_flags += ['-Xptxas=--warn-on-spills', '-Xcompiler=-fPIC,-Wall,-Wextra']
if get_option('werror')
  cuda_flags += '--Werror=all-warnings'
endif
foreach architecture : architectures
  cuda_flags += '-gencode=arch=compute_@0@,code=sm_@0@'.format(architecture)
endforeach
cuda_flags += '-gencode=arch=compute_@0@,code=compute_@0@'.format(architectures[-1])

# Meson's own CUDA support would link every program with nvcc, which cannot take sanitizers or
# whole archives. So nvcc makes one object, and the C++ linker does the rest.
compile_cuda = generator(
  nvcc,
  output: '@BASENAME@.o',
  depfile: '@BASENAME@.d',
  arguments: cuda_flags + [
    '-I' + meson.project_source_root() / 'src',
    '-MD', '-MF', '@DEPFILE@', '-c', '@INPUT@', '-o', '@OUTPUT@',
  ],
)

# The static runtime loads the driver only when asked, so the program starts without one.
toolkit = import('fs').parent(import('fs').parent(nvcc.full_path()))
cuda_runtime = declare_dependency(
  link_with: static_library('runtime', compile_cuda.process('runtime.cu'), link_language: 'cpp'),
  dependencies: [
    cpp.find_library('cudart_static', dirs: [toolkit / 'lib64', toolkit / 'lib']),
    cpp.find_library('dl'),
    cpp.find_library('rt'),
    threads,
  ],
)
