"""Running, finding and judging whole circuits."""
