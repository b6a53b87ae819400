"""The study: what a user is working on, and all that they have found and written.

Every change is applied to the stored study, under a lock that holds between threads and processes.
Nothing here draws, and `study`, `catalogue` and `contents` do not import torch.
"""
