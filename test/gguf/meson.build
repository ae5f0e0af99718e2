test(
  'gguf kernels',
  executable('gguf-kernel-test', 'kernel_test.cpp', dependencies: [catch, library, cuda_runtime]),
  suite: ['decode', 'simd'],
  timeout: 600,
)

python = find_program('python3')
foreach topic : ['container', 'values', 'like']
  test(
    'gguf_' + topic,
    python,
    args: ['-B', '-m', 'unittest', '--verbose', 'gguf.test_' + topic],
    workdir: meson.project_source_root() / 'test',
    env: {'UNQUANT': unquant.full_path()},
    depends: unquant,
    suite: 'end_to_end',
    timeout: 600,
  )
endforeach
