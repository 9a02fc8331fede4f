"""Models that generate: their prompts, and their steps."""
