"""What changed between two sets of rows: statuses, paired and unpaired timings, and steps in a history."""
