# Replaces the tools on the PATH if they are too old: see scripts/toolchain.sh.
channels: [conda-forge, nodefaults]
dependencies:
  - gxx=16
  - cmake>=4.4
