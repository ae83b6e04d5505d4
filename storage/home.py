"""The home folder, and what lies where in it."""

import os
from dataclasses import dataclass
from pathlib import Path

import platformdirs


@dataclass(frozen=True)
class Home:
    path: Path

    @staticmethod
    def at(path: str | Path | None = None) -> "Home":
        """The folder given, else `COBOTSTREAM_HOME`, else the user's data folder."""
        chosen = path or os.environ.get("COBOTSTREAM_HOME") or platformdirs.user_data_dir("cobotstream")
        return Home(Path(chosen).expanduser().resolve())

    @property
    def archive(self) -> Path:
        return self.path / "archive"

    @property
    def models(self) -> Path:
        return self.path / "models"

    @property
    def broker(self) -> Path:
        return self.path / "broker"

    @property
    def cluster(self) -> Path:
        """The address that the archive was last filled from, if that was not this home's own broker."""
        return self.path / "cluster.txt"

    @property
    def logs(self) -> Path:
        return self.path / "logs"
