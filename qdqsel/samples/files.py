"""Reading samples from the files and folders in which people keep them."""

from __future__ import annotations

import itertools
import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from qdqsel.errors import QdqselError, gist
from qdqsel.runtime.feeds import sanitised
from qdqsel.samples.arrays import DAMAGE, Inputs, Labelled, common_count, read_arrays
from qdqsel.samples.input_lists import read_input_list

_ANSWERS = re.compile(r"(?<![a-z])(output|label|target|expected|golden|prediction)s?(?![a-z])", re.IGNORECASE)
_MEDIA = re.compile(r"\.(jpe?g|png|bmp|webp|tiff?|heic|wav|mp[34]|flac|ogg|m4a)", re.IGNORECASE)


def read(path: Path, inputs: Inputs) -> Labelled:
    if not path.exists():
        raise QdqselError(f"The samples {path} do not exist. Check the path.")
    if _MEDIA.fullmatch(path.suffix):
        raise _not_tensors(path)
    reader = _folder if path.is_dir() else read_input_list if path.suffix.lower() in (".txt", ".list") else read_arrays
    return reader(path, inputs)


def _not_tensors(file: Path) -> QdqselError:
    return QdqselError(
        f"{file} is a photo or a sound, and only your own code knows how to make the model's input of it. Record your "
        "program, with `qdqsel record -o calls -- python app.py`, and give `calls` in place of the model. Or write a "
        "function that yields one dict of inputs for each file, and pass `--data FILE.py:FUNCTION`."
    )


def _in_order(folder: Path) -> list[Path]:
    """The visible files in a folder and below it. Sample 10 follows sample 9, which matters to a streaming model."""
    paths = (Path(at, name) for at, _, names in os.walk(folder, followlinks=True) for name in names)
    visible = (path for path in paths if not any(part.startswith(".") for part in path.relative_to(folder).parts))
    return sorted(
        visible, key=lambda path: [re.sub(r"\d+", lambda digits: digits[0].zfill(20), part) for part in path.parts]
    )


def _named_after(parts: Sequence[str], inputs: Inputs) -> str | None:
    """The input that a file or its folder is named after, as in mask.npy, mask_07.npy, 07_mask.npy or mask/07.npy."""
    spellings = {sanitised(name): name for name in inputs}
    for part in map(sanitised, reversed(parts)):
        for spelling in (part, re.sub(r"_?\d+$", "", part), re.sub(r"^(sample_?)?\d+_?", "", part)):
            if spelling in spellings:
                return spellings[spelling]
    return None


def _folder(folder: Path, inputs: Inputs) -> Labelled:
    files: dict[str, dict[Path, str | None]] = {".npz": {}, ".npy": {}, ".pb": {}}
    found = _in_order(folder)
    media = [file for file in found if _MEDIA.fullmatch(file.suffix)]
    if media and not any(file.suffix.lower() in files for file in found):
        raise _not_tensors(media[0])
    for file in (file for file in found if file.suffix.lower() in files):
        parts = file.relative_to(folder).with_suffix("").parts
        if (name := _named_after(parts, inputs)) or not any(map(_ANSWERS.search, parts)):
            files[file.suffix.lower()][file] = name
    for _, tensors in itertools.groupby(files[".pb"], lambda file: file.parent):
        yield from _tensors(list(tensors), inputs)
    for file in files[".npz"] if not files[".pb"] else ():
        yield from read_arrays(file, inputs)
    if files[".npy"] and not files[".pb"]:
        yield from _side_by_side(folder, _by_owner(folder, files[".npy"], inputs), inputs)


def _by_owner(folder: Path, files: Mapping[Path, str | None], inputs: Inputs) -> dict[str, list[Path]]:
    """Each input's .npy files: those named after it, or all if it is the only one, or input_0 for the first."""
    owned = defaultdict[str, list[Path]](list)
    is_named, names = any(files.values()), list(inputs)
    for file, name in files.items():
        number = re.fullmatch(r"input_?(\d+)", file.stem)
        if not is_named and len(names) > 1 and not (number and int(number[1]) < len(names)):
            raise QdqselError(
                f"{file} holds one array, and the model has {len(names)} inputs. Name each file in {folder} after its "
                f"input, as {sanitised(names[0])}_0.npy, or save each sample as an .npz file."
            )
        slot = int(number[1]) if number and len(names) > 1 else 0
        owned[(name or file.stem) if is_named else names[slot]].append(file)
    return owned


def _side_by_side(folder: Path, files: Mapping[str, Sequence[Path]], inputs: Inputs) -> Labelled:
    def column(name: str) -> Labelled:
        return (sample for file in files[name] for sample in read_arrays(file, {name: inputs[name]}))

    others = dict.fromkeys(files.keys() - inputs.keys(), np.zeros(0))
    for parts in itertools.zip_longest(*(column(name) for name in files if name in inputs)):
        if None in parts:
            raise QdqselError(f"The inputs in {folder} have different numbers of samples. Make them equal.")
        yield parts[0][0], others | {name: array for _, feed in parts for name, array in feed.items()}


def _tensor(file: Path) -> tuple[str, np.ndarray]:
    try:
        tensor = onnx.load_tensor(file, "protobuf")
        return tensor.name, onnx.numpy_helper.to_array(tensor)
    except (DecodeError, *DAMAGE) as error:
        raise QdqselError(f"{file} is not an ONNX tensor ({gist(error)}). Save it again.") from None


def _tensors(files: Sequence[Path], inputs: Inputs) -> Labelled:
    """The .pb files of one folder. They go by their tensors' names, or else follow each other in the inputs' order."""
    columns, folder = defaultdict[str, list[Path]](list), files[0].parent
    for file in files:
        columns[_tensor(file)[0]].append(file)
    if columns.keys().isdisjoint(inputs):
        files = files[: len(inputs)] if folder.name.startswith("test_data_set") else files
        columns = defaultdict(list, {name: list(files[n :: len(inputs)]) for n, name in enumerate(inputs) if files[n:]})
    common_count({name: len(each) for name, each in columns.items()}, folder)
    for sample in zip(*columns.values()):
        yield str(sample[0]), {name: _tensor(file)[1] for name, file in zip(columns, sample)}
