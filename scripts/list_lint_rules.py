"""Write docs/lint-rules.md from the rules' docstrings."""

from pathlib import Path

from numerics.linting.registry import manual

if __name__ == "__main__":
    (Path(__file__).parents[1] / "docs" / "lint-rules.md").write_text(manual())
