"""The process that reads `pytorch_model.bin`, with `weights_only`, so that a file can run no code.

Each line of its stdin has a path and a tensor's name, in JSON. It answers with a line: for no name the file's tensors,
and otherwise the number of bytes that follow. A string says what went wrong.
"""

import json
import pickle
import re
import signal
import sys
import warnings
import zipfile

import torch

_NESTS = "state_dict", "model_state_dict", "model", "module"  # where trainers put the weights, beside their own state


def main() -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # it ends with its parent, and without a traceback
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # the cores are the scheduler's
    files: dict[str, dict[str, torch.Tensor]] = {}
    for path, name in map(json.loads, sys.stdin):
        try:
            if name is None:
                files[path] = _load(path)
                _answer([(key, str(one.dtype).removeprefix("torch."), one.shape) for key, one in files[path].items()])
            else:
                data = files[path].pop(name).detach().contiguous().view(-1).view(torch.uint8).numpy().data
                _answer(len(data), data)
        except Exception as error:  # a bad pickle raises every kind
            _answer(_reason(error))


def _load(path: str) -> dict[str, torch.Tensor]:
    state = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))  # the oldest files are no zips
    if not isinstance(state, dict):
        raise ValueError("it holds no state dict")
    state = next((state[key] for key in _NESTS if isinstance(state.get(key), dict)), state)
    return {str(name): tensor for name, tensor in state.items() if isinstance(tensor, torch.Tensor)}


def _reason(error: Exception) -> str:
    """torch's own words advise loading the file unsafely."""
    if not isinstance(error, pickle.UnpicklingError):
        return re.split(r"\n|\. ", str(error))[0] or "it is cut off"
    found = re.search(r"GLOBAL (\S+)", str(error))
    return f"it holds {found[1] if found else 'something'}, which is no plain tensor; save it with save_pretrained()"


def _answer(line: object, data: bytes | memoryview = b"") -> None:
    sys.stdout.buffer.writelines([json.dumps(line).encode() + b"\n", data])
    sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
