"""The two folders that training writes: claimed before the work starts, and replaced only when asked."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout

from regraft.errors import ModelError
from regraft.files import atomic_file, atomic_folder, restore_interrupted_swap
from regraft.model.folder import CARD, MANIFEST, WEIGHTS
from regraft.model.manifest import Manifest
from regraft.report.card import model_card

if TYPE_CHECKING:
    from regraft.model.scorer import Scorer

_RUN_MARKER = "run.json"
_LOCK = ".lock"
_LITTER = {".DS_Store", "Thumbs.db", "desktop.ini"}


@dataclass(frozen=True)
class Outputs:
    model: Path
    run: Path

    @classmethod
    def at(cls, out: str | Path) -> "Outputs":
        model = Path(out).expanduser()
        if model.is_symlink() or model.name in ("", ".."):
            model = model.resolve()
        return cls(model, model.parent / f"{model.name}-run")

    @property
    def checkpoints(self) -> Path:
        return self.run / "checkpoints"

    @contextmanager
    def claim(self, *, overwrite: bool, resume: bool = False) -> Iterator[None]:
        """Keep other runs out, and refuse now whatever would stop the folders being written later."""
        self._check(overwrite=overwrite, resume=resume)
        self.run.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.run / _LOCK).acquire(timeout=0)
        except Timeout as cause:
            raise ModelError(
                f"{self.model}: another run is writing it. Wait, or choose another -o."
            ) from cause
        try:
            with lock:
                self._check(overwrite=overwrite, resume=resume)  # another run may have finished meanwhile
                if not (self.run / _RUN_MARKER).exists():
                    self._mark({})
                for leftover in self.run.glob("**/.*.partial*"):  # of a run that was killed
                    leftover.unlink()
                yield
        finally:
            with suppress(OSError):
                if _names_in(self.run) == {_RUN_MARKER}:
                    shutil.rmtree(self.run)

    def begin(self, identity: dict[str, Any], *, resume: bool) -> bool:
        """Record the data and settings of the run. True if `resume` finds this very run finished."""
        identity, earlier = json.loads(json.dumps(identity)), _read_json(self.run / _RUN_MARKER)
        if resume and (before := earlier.get("identity")):
            if changed := sorted(
                name for name in before | identity if before.get(name) != identity.get(name)
            ):
                raise ModelError(
                    f"{self.run}: cannot resume, because these have changed: {', '.join(changed)}. "
                    "Put them back, or start again with --overwrite."
                )
            if earlier.get("finished") and _names_in(self.model):
                return True
        else:
            shutil.rmtree(self.checkpoints, ignore_errors=True)
        self._mark({"identity": identity, "finished": False})
        return False

    def end(self) -> None:
        self._mark(_read_json(self.run / _RUN_MARKER) | {"finished": True})
        shutil.rmtree(self.checkpoints, ignore_errors=True)

    def _mark(self, record: dict[str, Any]) -> None:
        with atomic_file(self.run / _RUN_MARKER) as marker:
            marker.write_text(json.dumps({"written_by": "regraft"} | record, indent=2))

    def write_model(self, manifest: Manifest, scorer: "Scorer") -> Manifest:
        from regraft.model.weights import write_weights

        self._check_model_is_ours()
        with atomic_folder(self.model) as scratch:
            manifest = replace(manifest, weights_sha256=write_weights(scorer, scratch))
            (scratch / MANIFEST).write_bytes(manifest.to_json())
            (scratch / CARD).write_text(model_card(manifest), encoding="utf-8")
        return manifest

    def _check(self, *, overwrite: bool, resume: bool) -> None:
        restore_interrupted_swap(self.model)
        self._check_model_is_ours()
        if _names_in(self.run) and _read_json(self.run / _RUN_MARKER).get("written_by") != "regraft":
            raise ModelError(
                f"{self.run}: regraft did not write this, so it stays as it is. Choose another -o."
            )
        if overwrite or (resume and "identity" in _read_json(self.run / _RUN_MARKER)):
            return
        if _names_in(self.model):
            raise ModelError(f"{self.model}: a model is there. Choose another -o, or pass --overwrite.")
        if any(self.checkpoints.glob("[!.]*")):
            raise ModelError(
                f"{self.run}: an unfinished run is there. Pass --resume, or --overwrite to start again."
            )
        if _names_in(self.run) - {_RUN_MARKER} and not resume:
            raise ModelError(f"{self.run}: an earlier run is there. Choose another -o, or pass --overwrite.")

    def _check_model_is_ours(self) -> None:
        names = _names_in(self.model)
        if names and "weights_sha256" not in _read_json(self.model / MANIFEST):
            raise ModelError(
                f"{self.model}: regraft did not write this, so it stays as it is. Choose another -o."
            )
        if foreign := sorted(names - {MANIFEST, WEIGHTS, CARD}):
            raise ModelError(
                f"{self.model}: it holds {', '.join(foreign[:5])}, which training did not write and would be lost. "
                "Move that out, or choose another -o."
            )


def _names_in(path: Path) -> set[str]:
    if not path.is_dir():
        return {path.name} if path.exists() else set()
    names = {entry.name for entry in path.iterdir()} - _LITTER - {_LOCK}
    return {name for name in names if not (name.startswith(".") and ".partial" in name)}


def _read_json(path: Path) -> dict[str, Any]:
    """Empty unless the file holds a JSON object."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}
