# Each module drives the real program.
modules = [
  'test_command_line',
  'test_convert',
  'test_defaults',
  'test_dialects',
  'test_experts',
  'test_folders',
  'test_formats',
  'test_gate',
  'test_headers',
  'test_limits',
  'test_manners',
  'test_manual',
  'test_recognition',
  'test_reports',
  'test_schemas',
  'test_selection',
  'test_serving',
  'test_storage',
  'test_whole_models',
  'adapter.test_known_bases',
  'adapter.test_merging',
  'adapter.test_refusals',
  'adapter.test_running',
  'adapter.test_trained_files',
  'adapter.test_trainers',
  'adapter.test_vocabulary',
  'gguf.test_container',
  'gguf.test_like',
  'gguf.test_values',
  'quantize.test_defaults',
  'quantize.test_files',
  'quantize.test_jobs',
  'quantize.test_pipeline',
  'quantize.test_values',
  'remote.test_cache',
  'remote.test_hashes',
  'remote.test_names',
  'remote.test_nginx',
  'remote.test_reading',
  'remote.test_refusals',
  'remote.test_retries',
  'remote.test_secrets',
  'remote.test_settings',
  'remote.test_versions',
]

# These also run under ThreadSanitizer.
with_threads = [
  'adapter.test_running',
  'quantize.test_jobs',
  'quantize.test_pipeline',
  'remote.test_hashes',
  'remote.test_reading',
]

foreach module : modules
  test(
    module.replace('test_', ''),
    python,
    args: [unittest, 'cli.' + module],
    suite: ['cli'] + (module in with_threads ? ['threads'] : []),
    # It mostly sleeps, so it starts first.
    priority: module == 'remote.test_retries' ? 1 : 0,
    kwargs: module == 'test_limits' ? unscribbled : with_faults,
  )
endforeach
