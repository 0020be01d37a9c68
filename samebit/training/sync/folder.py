"""An update as a checkpoint, in a folder that the servers can read too."""

import json
import shutil
import uuid
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from samebit.training.sync import channels
from samebit.training.sync.servers import Remote


class FolderChannel:
    """A checkpoint that the servers hear of only when it is whole, and that is removed afterwards."""

    def __init__(self, servers: list[Remote], folder: Path, dtype: str, version: str | None) -> None:
        self.servers = servers
        self._version = version
        self._own = folder.absolute() / f"samebit-update-{dtype}"
        self._path = self._own / uuid.uuid4().hex  # a new name, of which no host's cache has an older file
        self._bucket: dict[str, Tensor] = {}
        self._bytes = 0
        self._files: dict[str, str] = {}  # by tensor

    def open(self) -> None:
        self.close()  # a trainer that was killed may have left one
        self._path.mkdir(parents=True)

    def add(self, name: str, tensor: Tensor) -> None:
        self._bucket[name] = tensor.cpu()
        self._bytes += tensor.nbytes
        if self._bytes >= channels.BUCKET_BYTES:
            self._write()

    def flush(self) -> None:
        if self._bucket:
            self._write()
        (self._path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": self._files}))

    def commit(self, number: int) -> str:
        post = self.servers[number].post
        reply = post("/update_weights_from_disk", model_path=str(self._path), weight_version=self._version)
        return str(reply["weight_version"])

    def close(self) -> None:
        shutil.rmtree(self._own, ignore_errors=True)

    def _write(self) -> None:
        file = self._path / f"{len(self._files)}.safetensors"
        save_file(self._bucket, file)
        file.chmod(self._path.stat().st_mode & 0o666)  # by the umask, since a server may run as another user
        self._files |= dict.fromkeys(self._bucket, file.name)
        self._bucket, self._bytes = {}, 0
