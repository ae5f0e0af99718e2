python = find_program('python3')
foreach topic : [
  'command_line',
  'convert',
  'dialects',
  'experts',
  'folders',
  'formats',
  'headers',
  'limits',
  'manners',
  'manual',
  'recognition',
  'reports',
  'selection',
  'serving',
  'storage',
  'whole_models',
]
  test(
    topic,
    python,
    args: ['-B', '-m', 'unittest', '--verbose', 'end_to_end.test_' + topic],
    workdir: meson.project_source_root() / 'test',
    env: {'UNQUANT': unquant.full_path()},
    depends: unquant,
    suite: 'end_to_end',
    timeout: 600,
  )
endforeach
