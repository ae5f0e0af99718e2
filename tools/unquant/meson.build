# CLI11 is all templates and runs once. Optimising it would take longer than it ever runs.
flag_parser = static_library(
  'flag_parser',
  'command_line.cpp',
  dependencies: [library.partial_dependency(compile_args: true, includes: true), cli11],
  override_options: ['optimization=0'],
)

program_sources = files(
  'convert_command.cpp',
  'definitions.cpp',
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
  'suggestions.cpp',
  'terminal.cpp',
  'urls.cpp',
  'validate_command.cpp',
  'values.cpp',
  'writing_run.cpp',
)
