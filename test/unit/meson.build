test(
  'unit',
  executable(
    'unit',
    'config_edit.cpp',
    'decision.cpp',
    'families.cpp',
    'file_names.cpp',
    'json.cpp',
    'mount_decision.cpp',
    'output_tensor.cpp',
    'recipe.cpp',
    'store.cpp',
    'text.cpp',
    dependencies: [catch, library, cuda_runtime],
    override_options: ['optimization=0', 'unity=off'],
  ),
  suite: 'unit',
)
