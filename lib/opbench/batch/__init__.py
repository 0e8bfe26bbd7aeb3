"""Run params as jobs: notebooks under papermill, locally or on Slurm, into a run folder."""
