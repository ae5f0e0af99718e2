test(
  'quantize_kernels',
  executable(
    'quantize_kernels',
    'kernels.cpp',
    dependencies: [catch, library, cuda_runtime],
    override_options: ['optimization=0', 'unity=off'],
  ),
  suite: ['unit', 'simd'],
)

python = find_program('python3')
foreach topic : ['files', 'jobs', 'values']
  test(
    'quantize_' + topic,
    python,
    args: ['-B', '-m', 'unittest', '--verbose', 'quantize.test_' + topic],
    workdir: meson.project_source_root() / 'test',
    env: {'UNQUANT': unquant.full_path(), 'UNQUANT_FAULTS': faults.full_path()},
    depends: [unquant, faults, mounts],
    suite: 'end_to_end',
    timeout: 600,
  )
endforeach
