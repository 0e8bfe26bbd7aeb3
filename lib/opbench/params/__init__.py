"""Read a params file, validate it, and plan its jobs. Importing this package needs no pydantic."""
