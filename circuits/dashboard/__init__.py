"""What the pages share. The first page imports only modules that do not import torch."""
