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

foreach topic : ['defaults', 'files', 'jobs', 'values']
  test(
    'quantize_' + topic,
    python,
    args: [unittest, 'quantize.test_' + topic],
    suite: 'end_to_end',
    kwargs: with_faults,
  )
endforeach
