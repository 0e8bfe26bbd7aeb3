# For a pull request: opbench pr --base main
ops:
  - ../kernels/relu2.py
dtypes: [float32, bfloat16]
probes: quick
budget: 0.3

# An op that is not named here is timed at its input factory's default sizes.
shapes:
  relu2: {rows: [1, 1k], cols: 1k}
