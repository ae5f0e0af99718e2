# tools/fuzz builds and runs these, with the library instrumented too.
if not get_option('fuzzers')
  subdir_done()
endif

foreach target : ['adapter', 'header', 'gguf', 'index', 'config', 'recognition', 'remote', 'whole_model']
  executable(
    target,
    target + '.cpp',
    include_directories: test_root,
    link_args: '-fsanitize=fuzzer',
    dependencies: [library, cuda_runtime],
  )
endforeach
