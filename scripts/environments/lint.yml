# Lints the Python code. The versions are pinned, because a new release can report new findings.
channels: [conda-forge, nodefaults]
dependencies:
  - mypy=2.3
  - ruff=0.16
  - numpy # for its type annotations
