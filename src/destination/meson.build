library_sources += files(
  'decision.cpp',
  'delivery.cpp',
  'fill.cpp',
  'guards.cpp',
  'publishing.cpp',
  'state.cpp',
  'work_folder.cpp',
)
