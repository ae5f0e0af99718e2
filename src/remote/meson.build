library_needs += dependency('libcurl', version: '>=7.87', include_type: 'system')
library_needs += dependency('libcrypto', include_type: 'system')

library_sources += files(
  'address.cpp',
  'client.cpp',
  'connection.cpp',
  'content_check.cpp',
  'environment.cpp',
  'hub_api.cpp',
  'hub_cache.cpp',
  'range_receiver.cpp',
  'refusals.cpp',
  'remote_file.cpp',
  'remote_store.cpp',
  'response.cpp',
  'trees.cpp',
  'url.cpp',
)
