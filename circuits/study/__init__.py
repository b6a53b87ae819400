"""The study: what the user is working on, and all that they have found and written.

Nothing here draws, so background jobs use it too. `Study` and `catalogue` do not import torch.
"""
