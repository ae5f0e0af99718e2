foreach topic : [
  'cache',
  'hashes',
  'names',
  'nginx',
  'reading',
  'refusals',
  'retries',
  'secrets',
  'settings',
  'versions',
]
  test(
    'remote_' + topic,
    python,
    args: [unittest, 'remote.test_' + topic],
    suite: topic in ['hashes', 'reading'] ? ['remote', 'threads'] : ['remote'],
    # It mostly sleeps, so it starts first.
    priority: topic == 'retries' ? 1 : 0,
    kwargs: on_program,
  )
endforeach
