"""The product's version, recorded in every file it writes."""

__version__ = "0.1.0"
