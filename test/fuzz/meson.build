# tools/fuzz builds and runs these.
if not get_option('fuzzers')
  subdir_done()
endif

sanitizers = ['-fsanitize=fuzzer,address,undefined', '-fno-sanitize-recover=all']

parser_sources = []
foreach name : [
  'checkpoint/config_edit',
  'core/buffer',
  'core/codes',
  'core/dtype',
  'core/finding',
  'core/interrupt',
  'core/json',
  'core/json_document',
  'core/name_table',
  'core/json_text',
  'core/json_writer',
  'core/shape',
  'core/text',
  'io/files',
  'io/input',
  'io/mapping',
  'io/system',
  'safetensors/header',
  'safetensors/header_writer',
  'safetensors/impostor',
  'safetensors/index',
]
  parser_sources += files('../../src' / name + '.cpp')
endforeach

parser_needs = declare_dependency(
  include_directories: source_root,
  compile_args: sanitizers,
  link_args: sanitizers,
  dependencies: [threads, fmt, simdjson],
)
parsers = static_library('parsers', parser_sources, dependencies: parser_needs)

foreach target : ['header', 'index', 'config']
  executable(target, target + '.cpp', link_with: parsers, dependencies: parser_needs)
endforeach
