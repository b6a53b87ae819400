"""The shared vocabulary: heads, edges, verdicts, errors, devices, progress and the disk cache."""
