"""Prompts, their corruptions, and the metric that an ablation is judged on."""
