library_sources += files('header.cpp')
