"""Exported image classifiers against transformers' pipeline."""

import base64
import importlib.util
import io
import json

import numpy as np
import PIL.Image
import pytest
import transformers
from numpy.testing import assert_allclose

from tests.export.ensembles import chain, image_file, write_image_classifier
from upwell_export import ExportError, export
from upwell_export.image_processors import read_preprocessing

SIDEWAYS = PIL.Image.Exif()
SIDEWAYS[0x0112] = 6
FILES = [
    image_file(123, 77),
    image_file(61, 200, "JPEG"),
    image_file(90, 50, "JPEG", exif=SIDEWAYS),
    image_file(40, 41, mode="P"),
    image_file(33, 20, "JPEG", mode="L"),
    image_file(70, 35, "JPEG", mode="CMYK"),
    image_file(1, 1),
]


@pytest.mark.parametrize(
    "family", ["ViT", "ConvNext", "DeiT", "Beit", "Bit", "Levit", "MobileNetV2", "MobileViT", "PoolFormer"]
)
def test_each_processor_is_followed_to_the_pixel(family):
    processor = getattr(transformers, f"{family}ImageProcessorPil")(
        **{"size": 288} if family == "MobileViT" else {}
    )
    plan = read_preprocessing(family, processor)
    for file in FILES[:2]:
        picture = PIL.Image.open(io.BytesIO(file))
        assert_allclose(plan.apply(picture), processor(images=picture)["pixel_values"][0], atol=1e-5)


def test_a_thin_strip_is_never_enlarged_whole(monkeypatch):
    processor = transformers.ConvNextImageProcessorPil(size={"shortest_edge": 224})
    plan, strip = read_preprocessing("model", processor), PIL.Image.open(io.BytesIO(image_file(1000, 10)))
    expected, resize, sizes = processor(images=strip)["pixel_values"][0], PIL.Image.Image.resize, []
    monkeypatch.setattr(
        PIL.Image.Image, "resize", lambda self, size, *rest: sizes.append(size) or resize(self, size, *rest)
    )
    assert_allclose(plan.apply(strip), expected, atol=2.01 * np.max(plan.weights))
    assert plan.apply(PIL.Image.new("RGB", (1, 1_000_000))).shape == (3, 224, 224)
    assert set(sizes) == {(224, 224)}


@pytest.mark.parametrize("problem", [None, "multi_label_classification"])
def test_labels_and_probabilities_equal_the_pipelines(tmp_path, repository, problem):
    processor = transformers.ConvNextImageProcessorPil(size={"shortest_edge": 32})
    folder = write_image_classifier(tmp_path / "source", processor, problem_type=problem)
    report = export(folder, name="model", repository=repository, method="trace")
    assert report.models == ["model", "model_preprocess", "model_classify", "model_image"]
    urls = [f"data:image/png;base64,{base64.b64encode(file).decode()}" for file in FILES]
    expected = transformers.pipeline("image-classification", folder)(urls)
    for given in (FILES, urls):
        found = chain(report, "preprocess", "classify")(image=given)
        assert [label.decode() for label in found["label"].flat] == [each[0]["label"] for each in expected]
        scores = [[each["score"] for each in row] for row in expected]
        assert_allclose(np.sort(found["probabilities"])[:, ::-1], scores, atol=1e-5)


def test_static_int8_calibrates_on_a_folder_of_images(tmp_path, repository):
    folder = write_image_classifier(tmp_path / "source", transformers.ViTImageProcessorPil(size=32))
    images = tmp_path / "images"
    (images / "cats").mkdir(parents=True)
    options = {"name": "model", "repository": repository, "quantize": "static", "calibration": images}
    with pytest.raises(ExportError, match=r"holds no \.jpg"):
        export(folder, **options)
    for name, content in {"a.PNG": FILES[0], "b.jpg": FILES[1], "._b.jpg": b"\0", "c.jpg": b"\0"}.items():
        (images / "cats" / name).write_bytes(content)
    with pytest.raises(ExportError, match=r"c\.jpg is not an image"):
        export(folder, **options)
    (images / "cats/c.jpg").unlink()
    assert "layers are int8" in str(export(folder, method="trace", **options))


def test_a_processor_that_keeps_the_aspect_ratio_is_refused(tmp_path, repository):
    processor = transformers.BitImageProcessorPil(size={"shortest_edge": 32}, do_center_crop=False)
    with pytest.raises(ExportError, match=r"^The image processor of .* does more than resize[^\n]*$"):
        export(write_image_classifier(tmp_path / "source", processor), name="model", repository=repository)
    assert not repository.exists()


@pytest.mark.skipif(importlib.util.find_spec("timm") is not None, reason="timm is installed")
def test_a_timm_model_names_its_extra(tmp_path, repository):
    (tmp_path / "config.json").write_text(json.dumps({"architecture": "resnet18", "pretrained_cfg": {}}))
    with pytest.raises(ExportError, match=r'pip install "upwell\[timm\]"'):
        export(tmp_path, name="model", repository=repository)
