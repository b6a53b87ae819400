"""Graphs of heads: selection, queries, layout and files."""
