"""timm's image classifiers, exported with timm and served without it."""

import base64
import io

import PIL.Image
import pytest
import transformers
from numpy.testing import assert_allclose

from tests.export.ensembles import image_file
from upwell_client import Client
from upwell_export import ExportError, export
from upwell_export.image_processors import read_preprocessing

pytestmark = pytest.mark.timeout(600)

RESNET = "timm/resnet18.a1_in1k"
FILES = [image_file(640, 427, "JPEG"), image_file(301, 500), image_file(90, 61)]


def test_a_published_model_equals_the_pipeline(serve, repository):
    export(RESNET, name="resnet", repository=repository)
    urls = [base64.b64encode(file).decode() for file in FILES]
    expected = transformers.pipeline("image-classification", RESNET)(urls)
    with serve("--no-llm", "--model-repository", repository) as server, Client(server.http_url) as client:
        for found, best in zip(client.classify("resnet_image", FILES), expected, strict=True):
            assert found.label == best[0]["label"]
            scores = sorted(found.probabilities.values(), reverse=True)[:5]
            assert_allclose(scores, [each["score"] for each in best], atol=1e-5)


def processor(**settings):
    config = {"input_size": [3, 96, 96], "crop_pct": 0.9, "interpolation": "bilinear"} | settings
    return transformers.TimmWrapperImageProcessor(config)


@pytest.mark.parametrize(
    "settings", [{}, {"crop_pct": 1.0}, {"crop_mode": "squash", "interpolation": "bicubic"}]
)
def test_each_way_to_crop_is_followed_to_the_pixel(settings):
    plan = read_preprocessing("model", processor(**settings))
    for picture in (PIL.Image.open(io.BytesIO(file)) for file in FILES):
        assert_allclose(plan.apply(picture), processor(**settings)(picture)["pixel_values"][0], atol=1e-5)


def test_a_border_is_refused():
    with pytest.raises(ExportError, match="does more than resize"):
        read_preprocessing("model", processor(crop_mode="border"))
