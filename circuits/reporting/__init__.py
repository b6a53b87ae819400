"""Results written for readers and for other tools."""
