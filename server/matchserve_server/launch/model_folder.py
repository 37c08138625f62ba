"""The folder that Triton is given: a link for each model, which is replaced in one step."""

import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

from google.protobuf import text_format

from matchserve_runtime.store.repository import CONFIG
from matchserve_server.launch.tuning import Tuning

MODELS = "models"


class ModelFolder:
    def __init__(self, scratch: Path) -> None:
        self.path, self._scratch = scratch / MODELS, scratch
        self.path.mkdir(exist_ok=True)

    def show(self, models: Mapping[str, Path], tuning: Tuning) -> None:
        """Hold these models, and no others."""
        tuned = tuning.configs(models)
        for name, folder in models.items():
            self.put(name, folder, text_format.MessageToString(tuned[name]).encode() if name in tuned else None)
        for link in list(self.path.iterdir()):
            if link.name not in models:
                self.remove(link.name)

    def put(self, name: str, folder: Path, config: bytes | None) -> None:
        """`config` takes the place of the folder's own."""
        target = folder.absolute()
        if config is not None:
            target = Path(tempfile.mkdtemp(prefix="view-", dir=self._scratch))
            for entry in folder.absolute().iterdir():
                if entry.name != CONFIG:
                    (target / entry.name).symlink_to(entry)
            (target / CONFIG).write_bytes(config)
        replaced = (self.path / name).resolve()
        (unfinished := self._scratch / "link").symlink_to(target)
        unfinished.replace(self.path / name)
        self._discard(replaced)

    def remove(self, name: str) -> None:
        replaced = (self.path / name).resolve()
        (self.path / name).unlink()
        self._discard(replaced)

    def _discard(self, target: Path) -> None:
        if target.parent == self._scratch.resolve() and target.name.startswith("view-"):
            shutil.rmtree(target)
