# conda env create -f environment.yml && conda activate opbench && make run
# make runs opbench from lib/. For the `opbench` command itself: pip install --no-deps -e .
name: opbench
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11,<3.14
  - pytorch=2.13
  - triton>=3.6
  - cxx-compiler
  - make
  - pip
  # NVRTC and the CUDA headers; cuda-version holds them to one release.
  - cuda-version=13
  - cuda-bindings
  - cuda-nvrtc
  - cuda-cudart-dev
  - cuda-crt-dev_linux-64  # on Arm: cuda-crt-dev_linux-aarch64
  - cuda-cccl
  - nvidia-ml-py
  - cloudpickle
  - filelock
  - ipykernel
  - ipywidgets
  - jinja2
  - jupyterlab
  - matplotlib-base
  - nbformat
  - numpy
  - pandas
  - papermill
  - psutil
  - pyarrow
  - pydantic
  - pyyaml
  - rich
  - scipy
  - submitit
  - tqdm
  - hypothesis
  - mypy
  - pytest
  - pytest-xdist
  - ruff
