"""The built-in tasks, one to a file. `tasks/registry.py` lists them."""
