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

foreach topic : ['merging', 'refusals', 'running', 'trained_files', 'trainers',  'vocabulary']
  test(
    'adapter_' + topic,
    python,
    args: [unittest, 'adapter.test_' + topic],
    suite: topic == 'running' ? ['end_to_end', 'threads'] : ['end_to_end'],
    kwargs: on_program,
  )
endforeach
