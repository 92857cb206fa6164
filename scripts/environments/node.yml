# Replaces the Node.js on the PATH if it is too old: see scripts/toolchain.sh.
channels: [conda-forge, nodefaults]
dependencies:
  - nodejs>=26
