"""The toy trainer, and timelines over checkpoints."""
