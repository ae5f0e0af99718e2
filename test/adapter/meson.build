test(
  'adapter_kernel',
  executable(
    'adapter_kernel',
    'kernel_test.cpp',
    dependencies: [catch, library, cuda_runtime],
    override_options: ['optimization=0', 'unity=off'],
  ),
  suite: ['unit', 'simd'],
)

python = find_program('python3')
foreach topic : ['merging', 'refusals', 'running', 'vocabulary']
  test(
    'adapter_' + topic,
    python,
    args: ['-B', '-m', 'unittest', '--verbose', 'adapter.test_' + topic],
    workdir: meson.project_source_root() / 'test',
    env: {'UNQUANT': unquant.full_path()},
    depends: unquant,
    suite: topic == 'running' ? ['end_to_end', 'threads'] : ['end_to_end'],
    timeout: 600,
  )
endforeach
