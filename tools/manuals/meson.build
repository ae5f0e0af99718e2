# The program writes its own manual and completions, from its option definitions.
if meson.can_run_host_binaries()
  datadir = get_option('datadir')
  foreach kind, place : {
    'man': ['unquant.1', get_option('mandir') / 'man1'],
    'bash': ['unquant', datadir / 'bash-completion/completions'],
    'zsh': ['_unquant', datadir / 'zsh/site-functions'],
  }
    custom_target(
      kind,
      output: place[0],
      command: [unquant, 'generate', kind],
      capture: true,
      install: true,
      install_dir: place[1],
    )
  endforeach
endif
