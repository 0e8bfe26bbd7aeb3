"""What validation and timing share: targets, cases, worker processes, the machine's description."""
