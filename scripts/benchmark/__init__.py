"""The sections and helpers of scripts/bench."""
