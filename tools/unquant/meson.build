# CLI11 is all templates and runs once. Optimising it would take longer than it ever runs.
flag_parser = static_library(
  'flag_parser',
  'command_line.cpp',
  dependencies: [library.partial_dependency(compile_args: true, includes: true), cli11],
  override_options: ['optimization=0'],
)

# What the program has in common with the Python module.
settings = static_library(
  'settings',
  ['definitions.cpp', 'outcome.cpp', 'suggestions.cpp', 'urls.cpp', 'values.cpp'],
  dependencies: library.partial_dependency(compile_args: true, includes: true),
)

program_sources = files(
  'convert_command.cpp',
  'diff_command.cpp',
  'error_chart.cpp',
  'findings_report.cpp',
  'inspect_command.cpp',
  'log.cpp',
  'main.cpp',
  'manuals.cpp',
  'progress_display.cpp',
  'quantize_command.cpp',
  'signals.cpp',
  'terminal.cpp',
  'validate_command.cpp',
  'writing_run.cpp',
)
