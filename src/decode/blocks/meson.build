library_sources += files('blocks.cpp')
