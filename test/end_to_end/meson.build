foreach topic : [
  'command_line',
  'convert',
  'defaults',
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
    args: [unittest, 'end_to_end.test_' + topic],
    suite: 'end_to_end',
    kwargs: on_program,
  )
endforeach
