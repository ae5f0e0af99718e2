test(
  'unit',
  executable(
    'unit',
    'config_edit.cpp',
    'file_names.cpp',
    'json.cpp',
    'text.cpp',
    dependencies: [catch, library],
    override_options: ['optimization=0'],
  ),
  suite: 'unit',
)
