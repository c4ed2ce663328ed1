"""Reading the pipeline tag from a model card."""

from pathlib import Path

import yaml


def pipeline_tag(directory: Path, default: str) -> str:
    """The tag in the card's front matter. The default is what the Hub would go by without one."""
    try:
        before, front_matter, _ = (directory / "README.md").read_text(encoding="utf-8-sig").split("---", 2)
        tag = None if before.strip() else yaml.safe_load(front_matter).get("pipeline_tag")
    except (OSError, ValueError, AttributeError, yaml.YAMLError):
        tag = None
    return tag if isinstance(tag, str) else default
