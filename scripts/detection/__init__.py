"""Generates PyTorch jobs and faults from a seed, and measures how often rankdiff's verdict on them is right."""
