# Loaded before any sanitizer's runtime, so it must not need one.
faults = shared_module(
  'faults',
  'faults.cpp',
  cpp_args: get_option('b_sanitize') == 'none' ? [] : '-DFAULTS_BESIDE_SANITIZER',
  dependencies: cpp.find_library('dl', required: false),
  override_options: ['b_sanitize=none', 'b_lundef=false'],
)

mounts = shared_module(
  'mounts',
  'mounts.cpp',
  dependencies: cpp.find_library('dl', required: false),
  override_options: ['b_sanitize=none', 'b_lundef=false'],
)

# The exhaustive ones repeat a run for each of its system calls, along paths that others cover too.
further_suites = {
  'test_faults.DiskFull': 'exhaustive',
  'test_faults.Hiccups': 'exhaustive',
  'test_mount_faults': 'exhaustive',
  'test_mount_races': 'exhaustive',
  'test_races.Overtaking': 'exhaustive',
  'test_rivals.BothPaused': 'exhaustive',
  'test_threads': 'threads',
}

with_faults = on_program + {
  'env': on_program['env'] + {'UNQUANT_FAULTS': faults.full_path()},
  'depends': [unquant, faults, mounts],
}

# Meson has the allocator scribble over every buffer, which shows output bytes that nothing wrote. The
# tests in cli see those, and here it would add a third to thousands of runs of one conversion.
unscribbled = with_faults + {'env': with_faults['env'] + {'MALLOC_PERTURB_': '0'}}

# The tests that repeat a tiny conversion for each of its system calls would mostly wait for the
# disk's journal, which has no bearing on them.
in_memory = unscribbled + {'env': unscribbled['env'] + {'TMPDIR': '/dev/shm'}}

foreach case : [
  'test_continuing',
  'test_faults.Crashes',
  'test_faults.DiskFull',
  'test_faults.Hiccups',
  'test_faults.IoErrors',
  'test_faults.OtherLayouts',
  'test_faults.Signals',
  'test_mount_faults',
  'test_mount_races',
  'test_mounts',
  'test_races.FreeRunning',
  'test_races.Interleavings',
  'test_races.Overtaking',
  'test_races.Parts',
  'test_rclone',
  'test_rivals.BothPaused',
  'test_rivals.DryRun',
  'test_rivals.OneKilled',
  'test_rivals.OnePaused',
  'test_sources',
  'test_threads',
]
  test(
    case.replace('test_', ''),
    python,
    args: [unittest, 'faults.' + case],
    suite: ['faults'] + further_suites.get(case, []),
    kwargs: further_suites.get(case, '') == 'exhaustive' ? in_memory : unscribbled,
  )
endforeach
