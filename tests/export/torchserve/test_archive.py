import json
import zipfile

import pytest
import torch

from tests.export.sources import Centred, snapshot
from upwell_export import ExportError, export


def archive(store, name="centred", **options):
    return export(
        Centred(), name=name, repository=store, format="torchserve", example_inputs=torch.eye(3), **options
    )


def test_each_export_adds_a_version_and_harms_no_folder_of_its_name(tmp_path, monkeypatch):
    # torch-model-archiver deletes $TMPDIR/NAME, and splits and globs its paths.
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    store = tmp_path / "centred" / "a, b [1]*"
    store.mkdir(parents=True)
    first = archive(store)
    kept = first.artifact.read_bytes()
    second = archive(store)
    assert sorted(store.iterdir()) == [store / "centred-v2.mar", store / "centred.mar"]
    assert first.artifact.read_bytes() == kept and str(second.artifact) in str(second)
    with zipfile.ZipFile(second.artifact) as packed:
        model = json.loads(packed.read("MAR-INF/MANIFEST.json"))["model"]
    assert (model["modelName"], model["modelVersion"], second.version) == ("centred", "2", 2)


def test_a_failure_leaves_the_store_as_it_was(tmp_path, monkeypatch):
    (store := tmp_path / "store").mkdir()
    (store / "other.mar").write_bytes(b"kept")
    before = snapshot(store)
    with pytest.raises(ExportError, match="--native"):
        archive(store, native=True)
    (tmp_path / "model_archiver.py").write_text("raise OSError('No space left on device')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(ExportError, match=r"^torch-model-archiver failed: .*No space left on device$"):
        archive(store)
    assert snapshot(store) == before
