python = find_program('python3')
foreach topic : ['cache', 'names', 'nginx', 'reading', 'refusals', 'retries', 'secrets', 'versions']
  test(
    'remote_' + topic,
    python,
    args: ['-B', '-m', 'unittest', '--verbose', 'remote.test_' + topic],
    workdir: meson.project_source_root() / 'test',
    env: {'UNQUANT': unquant.full_path()},
    depends: unquant,
    suite: topic == 'reading' ? ['remote', 'threads'] : ['remote'],
    # It mostly sleeps, so it starts first.
    priority: topic == 'retries' ? 1 : 0,
    timeout: 600,
  )
endforeach
