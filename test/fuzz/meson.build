# tools/fuzz builds and runs these, with the library instrumented too.
if not get_option('fuzzers')
  subdir_done()
endif

targets = [
  'adapter',
  'config',
  'gguf',
  'header',
  'index',
  'marker',
  'pattern',
  'recognition',
  'remote',
  'schema',
  'side_files',
  'training',
  'whole_model',
]
foreach target : targets
  executable(
    target,
    target + '.cpp',
    include_directories: test_root,
    cpp_args: coverage,
    link_args: '-fsanitize=fuzzer',
    dependencies: [library, cuda_runtime],
  )
endforeach
