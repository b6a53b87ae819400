"""Composition scores: the measures, their baselines and what lies inside an edge."""
