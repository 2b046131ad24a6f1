"""A result on disk. The session, the exam and `compare` all open it here, and so run the same code."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import onnx_ir as ir

from qdqsel.adapters.buckets import Sizes
from qdqsel.adapters.caches import Cache
from qdqsel.adapters.contract import (
    BUCKET_MANIFEST,
    CACHE_MANIFEST,
    FIRST,
    FORMATS,
    FRONT,
    WEIGHTS,
    BucketManifest,
    Contract,
    Signature,
)
from qdqsel.errors import QdqselError
from qdqsel.frontend import loading
from qdqsel.frontend.prepare import prepare
from qdqsel.frontend.structure import normalize
from qdqsel.htp.targets import Target, find_target
from qdqsel.runtime import contexts, host, manifests
from qdqsel.runtime.feeds import Run
from qdqsel.runtime.foreign import infer_foreign
from qdqsel.runtime.wrapping import around
from qdqsel.writing import companions_of


@dataclass(frozen=True)
class Artifact:
    """A model, a compiled context or a folder, whose checksums hold."""

    contract: Contract
    static: Mapping[Sizes, Path]
    drop_ins: Mapping[Sizes, Path] = field(default_factory=dict)  # folders of 0.2 and earlier have none
    made_for: Target | None = None  # if a folder says
    manifest: manifests.Manifest | None = None  # a folder's

    @staticmethod
    def open(path: Path) -> Artifact:
        if not path.is_dir():
            return Artifact(Contract(), {(): path})
        found = {name: manifests.read(path / name, form) for name, form in FORMATS.items() if (path / name).exists()}
        if not found:
            raise QdqselError(
                f"{path} has no {BUCKET_MANIFEST}. Name an .onnx file, or a whole folder that qdqsel wrote."
            )
        manifest = next(iter(found.values()))
        manifest.check_files()
        about = manifest.read_as(Signature)
        contract = Contract(
            about.inputs,
            about.outputs,
            found[CACHE_MANIFEST].read_as(Cache) if CACHE_MANIFEST in found else None,
            standard_form(loading.load(path / FIRST)) if FIRST in manifest.files else None,
            found[BUCKET_MANIFEST].read_as(BucketManifest).read() if BUCKET_MANIFEST in found else None,
            standard_form(loading.load(path / FRONT)) if FRONT in manifest.files else None,
        )
        static, drop_ins = (
            {sizes: path / name(sizes) for sizes in contract.sizes if name(sizes) in manifest.files}
            for name in (contract.static_file, contract.session_file)
        )
        if contract.unchanging:  # only the host can keep them from one call to the next
            drop_ins = {}
        return Artifact(contract, static, drop_ins, find_target(about.arch, about.soc_model), manifest)

    @property
    def largest(self) -> Path:
        """The static model of the largest size."""
        return self.static[self.contract.sizes[-1]]

    @property
    def files(self) -> list[Path]:
        """All the files that it may consist of."""
        if self.manifest:
            return [self.largest.with_name(name) for name in (*self.manifest.files, *FORMATS)]
        return [self.largest, *companions_of(self.largest)]

    def target(self, arch: str | None, soc: str | int | None) -> Target:
        """The chip to run on: the one that is asked for or present, or else the one that it was made for."""
        if contexts.manifest_path(self.largest).exists():
            return contexts.check_to_run(self.largest, arch, soc).target
        return self.made_for if self.made_for and not (arch or soc or host.has_npu()) else host.target(arch, soc)

    def file(self, sizes: Sizes) -> Path:
        """The file that answers calls of this size."""
        return self.drop_ins.get(sizes) or self.static[sizes]

    def runner(self, open_file: Callable[[Sizes], Run], front: Run | None = None) -> Run:
        """Answer the user's calls. `open_file` runs `file(sizes)`, through any integer or channels-last ports."""

        def adapted(sizes: Sizes) -> Run:
            return around([] if sizes in self.drop_ins else self.contract.adapters(sizes), open_file(sizes))

        return self.contract.runner(adapted, front)

    def check_unchanged(self, sizes: Sizes) -> None:
        """Refuse a size whose files are no longer those that the folder had when it was opened."""
        assert self.manifest is not None
        form = self.manifest.form._replace(again="The folder has changed since the session was opened. Open it again.")
        own = re.compile(rf"{self.static[sizes].stem}[._]")
        names = (name for name in self.manifest.files if name in (WEIGHTS, self.file(sizes).name) or own.match(name))
        self.manifest._replace(form=form).check_files(names)


def standard_form(model: ir.Model) -> ir.Model:
    """Bring a part of the user's model to the opset of the static models, so that it can stand beside one."""
    normalize(model)
    return prepare(model, infer_foreign).model
