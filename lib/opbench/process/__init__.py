"""Start, watch and end child processes. `child` and `signals` import only the standard library."""
