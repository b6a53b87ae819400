"""Choose a model."""
