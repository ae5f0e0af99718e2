test(
  'gguf kernels',
  executable('gguf-kernel-test', 'kernel_test.cpp', dependencies: [catch, library, cuda_runtime]),
  suite: ['decode', 'simd'],
  timeout: 600,
)

foreach topic : ['container', 'values', 'like']
  test(
    'gguf_' + topic,
    python,
    args: [unittest, 'gguf.test_' + topic],
    suite: 'end_to_end',
    kwargs: on_program,
  )
endforeach
