# The table of families: each is families/NAME.cpp. Recognisers run in this order, which matters
# where two could claim one tensor.
families = [
  'gguf',  # It takes every tensor of its container, to which no other rule applies.
  'unsupported',

  # Producers that write several formats. They say what they know before any format looks.
  'comfyui',
  'modelopt',
  'quark',
  'mimo',
  'torchao',

  'bitsandbytes',
  'exl2',
  'awq',  # Its tensors have the same names as the next one's.
  'gptq',
  'mlx',
  'inkling',
  'nvfp4',  # The block scales of these two look like FP8 weights.
  'mxfp4',
  'compressed_tensors',
  'fp8',

  # What is left.
  'unknown_packing',
  'activations',
  'plain_fp8',
  'rotations',
]

rows = []
foreach family : families
  library_sources += files('families' / family + '.cpp')
  rows += 'ROW(@0@)'.format(family)
endforeach

configure_file(output: 'family_table.h', configuration: {'UNQUANT_FAMILIES(ROW)': ' '.join(rows)})
