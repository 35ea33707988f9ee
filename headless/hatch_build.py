"""Hatch hook that copies the version and version constraints from the root pyproject.toml."""

import re
import tomllib
from pathlib import Path
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface
from packaging.requirements import Requirement


class RootMetadataHook(MetadataHookInterface):
    """Derives the headless build's metadata from the full build's, so that it is defined once."""

    def update(self, metadata: dict[str, Any]) -> None:
        root = Path(self.root).parent
        pyproject = tomllib.loads((root / "pyproject.toml").read_text(encoding="utf-8"))
        project = pyproject["project"]
        version_path = root / pyproject["tool"]["hatch"]["version"]["path"]
        [version] = re.findall(r'__version__ = "(.+)"', version_path.read_text(encoding="utf-8"))
        # The versions must differ, so that installing either build replaces the other.
        metadata["version"] = f"{version}+headless"
        metadata["requires-python"] = project["requires-python"]
        metadata["classifiers"] = [
            classifier for classifier in project["classifiers"] if "Jupyter" not in classifier
        ]
        metadata["dependencies"] = [
            dependency
            for dependency in project["dependencies"]
            if Requirement(dependency).name not in self.config["excluded-dependencies"]
        ]
