"""The batch: params -> jobs -> notebooks under papermill -> a run folder.

Nothing is imported here: `check` and `bench` use parts of it where papermill and pydantic are absent.
"""
