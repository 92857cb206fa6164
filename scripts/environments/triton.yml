# Compiles and interprets the recorder's GPU kernel without a GPU: see docs/performance.md.
channels: [conda-forge, nodefaults]
dependencies:
  - numpy<2.4 # Triton 3.6's interpreter converts one-element arrays to scalars.
  - pytest
  - pytorch-cpu
  - triton>=3.6
