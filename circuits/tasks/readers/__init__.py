"""A user's prompts, from a file or from Python objects to rows, and from rows to token ids."""
