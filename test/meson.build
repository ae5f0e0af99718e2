catch2 = dependency('catch2', required: get_option('tests'), include_type: 'system')
if not catch2.found()
  subdir_done()
endif

test_root = include_directories('.')

# Catch2 with a main(). Version 2 is one large header, which is slow to optimise.
catch = declare_dependency(
  link_with: static_library(
    'catch_main',
    'support/catch_main.cpp',
    dependencies: catch2,
    override_options: ['optimization=0'],
  ),
  include_directories: test_root,
  dependencies: catch2,
)

# What the tests that drive the real program share.
python = find_program('python3')
unittest = ['-B', '-m', 'unittest', '--verbose']
on_program = {
  'workdir': meson.current_source_dir(),
  'env': {'UNQUANT': unquant.full_path()},
  'depends': unquant,
  'timeout': 600,
}

subdir('unit')
subdir('faults')
subdir('cli')
subdir('fuzz')
