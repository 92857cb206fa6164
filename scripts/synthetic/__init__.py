"""Seeded msprobe dumps of any layout and size, written without PyTorch. scripts/generate_dumps.py is the CLI."""
