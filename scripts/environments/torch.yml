# Runs the recorder's tests and the scenarios.
channels: [conda-forge, nodefaults]
dependencies:
  - python>=3.12
  - pytorch-cpu>=2.13
  - accelerate
  - h5py
  - lightning
  - pandas
  - peft
  - pytest
  - timm
  - transformers>=5.17
