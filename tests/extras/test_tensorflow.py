import json
import re
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
import torch
import tritonclient.http as triton
from numpy.testing import assert_allclose

from tests.export.sources import snapshot
from tests.support.serving import UPWELL
from upwell_export import CheckFailed, ExportError

RANDOM = np.random.default_rng(1)
ROWS = RANDOM.normal(size=(5, 4)).astype("float32")


def assert_same(run, expected, **inputs):
    actual = run(**{name: torch.from_numpy(array) for name, array in inputs.items()})
    for got, want in zip(actual, tf.nest.flatten(expected), strict=True):
        assert_allclose(got, want, atol=1e-5)


def manifest(report):
    return json.loads(report.artifact.with_name("upwell.json").read_text())


def save_function(folder, function, **specs):
    module = tf.Module()
    module.call = tf.function(function, [tf.TensorSpec(*spec, name) for name, spec in specs.items()])
    tf.saved_model.save(module, str(folder), signatures=module.call)
    return folder


def convolutional(library):
    layers = library.layers
    stack = [layers.Conv2D(4, 3, strides=2), layers.BatchNormalization(), layers.MaxPooling2D(5)]
    stack += [layers.Dropout(0.5), layers.GlobalAveragePooling2D(), layers.Dense(3, "softmax", name="scores")]
    return library.Sequential([library.Input((None, None, 3), name="image"), *stack])


@pytest.mark.parametrize(
    ("library", "file"),
    [(keras, "net.keras"), (keras, "my net.h5"), (tf_keras, "net.keras"), (tf_keras, "net.hdf5")],
)
def test_a_file_of_either_keras_takes_images_of_any_size(exported, tmp_path, library, file):
    model = convolutional(library)
    model.save(str(tmp_path / file))
    report, run = exported(tmp_path / file)
    assert (report.method, [each.output for each in report.outputs]) == ("tf2onnx", ["scores"])
    assert len(report.shapes) > 4
    image = RANDOM.random((3, 41, 19, 3), "float32")
    assert_same(run, model(image), image=image)


@pytest.mark.parametrize(("library", "kind"), [(keras, "LSTM"), (tf_keras, "GRU")])
def test_a_recurrent_model_masks_padding_at_either_end(exported, tmp_path, library, kind):
    layers = library.layers
    stack = [layers.Embedding(50, 8, mask_zero=True), layers.Bidirectional(getattr(layers, kind)(4))]
    model = library.Sequential([library.Input((None,), name="ids", dtype="int32"), *stack])
    model.save(str(tmp_path / "net.keras"))
    report, run = exported(tmp_path / "net.keras")
    assert manifest(report)["inputs"][0]["bound"] == 50
    ids = np.array([[0, 0, 7, 49, 3], [5, 6, 0, 0, 0], [1, 2, 3, 4, 5]], "int32")
    assert_same(run, model(ids), ids=ids)


def test_a_transformer_keeps_the_keys_of_its_dicts(exported, tmp_path):
    inputs = {"words": keras.Input((None, 8)), "gain": keras.Input((1,))}
    states = keras.layers.MultiHeadAttention(2, 4)(inputs["words"], inputs["words"])
    states = keras.layers.Dense(8, "gelu")(keras.layers.LayerNormalization()(states))
    pooled = keras.layers.GlobalAveragePooling1D()(states) * inputs["gain"]
    model = keras.Model(inputs, {"states": states, "pooled": pooled})
    model.save(tmp_path / "net.keras")
    report, run = exported(tmp_path / "net.keras")
    assert [each.output for each in report.outputs] == ["pooled", "states"]
    given = {"words": RANDOM.random((3, 11, 8), "float32"), "gain": ROWS[:3, :1].copy()}
    assert_same(run, model(given), **given)


class Scorer(tf.Module):
    def __init__(self):
        self.matrix = tf.Variable(RANDOM.normal(size=(4, 3)).astype("float32"))

        def score(features, gain):
            scores = features @ self.matrix * gain[:, None]
            return {"scores": scores, "best": tf.argmax(scores, axis=1)}

        def branch(x):
            return {"y": tf.cond(tf.reduce_max(x) > 1000, lambda: x * 0 - 1, lambda: x * 2)}

        specs = [tf.TensorSpec([None, 4], name="Features"), tf.TensorSpec([None], name="gain")]
        self.score = tf.function(score, specs, autograph=False)
        self.branch = tf.function(branch, [tf.TensorSpec([None, 4], name="x")], autograph=False)


def test_a_signature_is_chosen_by_name(exported, tmp_path):
    model = Scorer()
    tf.saved_model.save(model, str(tmp_path / "saved"), {"score": model.score, "branch": model.branch})
    with pytest.raises(ExportError, match=r"no signature serving_default\. --signature takes branch, score"):
        exported(tmp_path / "saved")
    _, run = exported(tmp_path / "saved/saved_model.pb", signature="branch")
    assert_same(run, ROWS * 2, x=ROWS)
    assert_same(run, np.full_like(ROWS, -1), x=ROWS + 5000)


def test_clients_of_tritons_tensorflow_backend_stay_as_they_are(serve, repository, tmp_path):
    model, old = Scorer(), tmp_path / "old"
    signatures = {"serving_default": model.branch, "score": model.score}
    tf.saved_model.save(model, str(old / "1/model.savedmodel"), signatures)
    (old / "classes.txt").write_text("red\ngreen\nblue\n")
    (old / "config.pbtxt").write_text("""
        platform: "tensorflow_savedmodel" max_batch_size: 8
        input [{name: "Features" data_type: TYPE_FP32 dims: [4]},
               {name: "gain" data_type: TYPE_FP32 dims: [1] reshape {shape: []}}]
        output [{name: "scores" data_type: TYPE_FP32 dims: [3] label_filename: "classes.txt"}]
        parameters {key: "TF_SIGNATURE_DEF" value {string_value: "score"}}
    """)
    # A process of its own, where TensorFlow loads after torch and has yet to print its greetings.
    command = [*UPWELL, "export", old, "--name=scorer", "--repository", repository]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    gain = ROWS[:, :1].copy()
    inputs = [
        triton.InferInput(name, array.shape, "FP32").set_data_from_numpy(array)
        for name, array in {"Features": ROWS, "gain": gain}.items()
    ]
    with serve("--no-llm", "--model-repository", repository) as server:
        client = triton.InferenceServerClient(server.http_address)
        scores = client.infer("scorer", inputs).as_numpy("scores")
        top = client.infer("scorer", inputs, outputs=[triton.InferRequestedOutput("scores", class_count=1)])
    expected = model.score(ROWS, gain[:, 0])
    assert_allclose(scores, expected["scores"], atol=1e-5)
    labels = [each.decode().rpartition(":")[2] for each in top.as_numpy("scores").ravel()]
    assert labels == [["red", "green", "blue"][index] for index in expected["best"]]


def test_one_process_can_export_from_tensorflow_and_then_from_pytorch(repository, tmp_path):
    save_function(tmp_path / "saved", lambda x: x * 2, x=([None, 4], tf.float32))
    program = f"""
import torch, upwell_export
options = dict(repository={str(repository)!r})
upwell_export.export({str(tmp_path / "saved")!r}, name="first", **options)
upwell_export.export(torch.nn.Linear(4, 2), name="second", example_inputs=torch.ones(2, 4), **options)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    assert sorted(path.name for path in repository.iterdir()) == ["first", "second"]


def test_a_saved_model_of_tensorflow_1_is_converted(exported, tmp_path):
    v1, weights = tf.compat.v1, RANDOM.normal(size=(4, 3)).astype("float32")
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [None, 4], "inputs/raw")
        y = tf.nn.relu(x @ v1.Variable(weights, use_resource=False))
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, str(tmp_path / "saved"), {"input:0": x}, {"dense/Relu:0": y})
    report, run = exported(tmp_path / "saved")
    assert report.outputs[0].output == "dense/Relu:0"
    assert_same(run, np.maximum(ROWS @ weights, 0), **{"input:0": ROWS})


def test_an_input_of_unknown_rank_takes_its_shape_from_the_example(exported, tmp_path):
    save_function(tmp_path / "saved", lambda a: tf.reduce_sum(a, -1), a=(None, tf.float32))
    report, run = exported(tmp_path / "saved", example_inputs={"a": ROWS})
    assert manifest(report)["inputs"][0]["shape"] == ["batch", 4]
    assert_same(run, ROWS[:3].sum(axis=1), a=ROWS[:3])


def test_what_keras_3_exports_can_be_quantised(exported, tmp_path):
    model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(256, "relu"), keras.layers.Dense(64)])
    model.export(tmp_path / "saved", verbose=False)
    plain, _ = exported(tmp_path / "saved")
    report, _ = exported(tmp_path / "saved", quantize="dynamic", optimize=True)
    assert report.size < plain.size / 3


def test_a_conversion_that_differs_from_tensorflow_fails_the_check(exported, repository, tmp_path):
    save_function(tmp_path / "saved", lambda x: x + tf.random.uniform(tf.shape(x)), x=([None, 4], tf.float32))
    with pytest.raises(CheckFailed, match="max difference"):
        exported(tmp_path / "saved")
    assert not repository.exists()


@keras.saving.register_keras_serializable("absent")
class Custom(keras.layers.Layer):
    def call(self, x):
        return x


def save_custom(path):
    keras.Sequential([keras.Input((4,)), Custom()]).save(path)
    keras.saving.get_custom_objects().clear()
    Custom.__module__ = "absent"


def cut_short(path):
    convolutional(keras).save(path)
    path.write_bytes(path.read_bytes()[:2000])


def lose_variables(path):
    convolutional(keras).export(path, verbose=False)
    (path / "variables/variables.index").unlink()


def save_lambda(path):
    tf_keras.Sequential([tf_keras.Input((4,)), tf_keras.layers.Lambda(lambda x: x * 2)]).save(str(path))


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("net.keras", cut_short, "Cannot load"),
        ("net.h5", cut_short, "truncated"),
        ("net.weights.h5", lambda path: convolutional(keras).save_weights(path), "holds weights alone"),
        ("net.h5", save_lambda, "has a Lambda layer"),
        ("net.keras", save_custom, "as a SavedModel.*Custom"),
        ("saved", lose_variables, "Cannot load.*variables"),
        ("saved", lambda path: tf.saved_model.save(tf.Module(), str(path)), "has no signature"),
        (
            "saved",
            lambda path: save_function(path, lambda a: tf.strings.length(a), a=([None], tf.string)),
            "a is string",
        ),
        (
            "saved",
            lambda path: save_function(path, lambda a: tf.math.lgamma(a), a=([None], tf.float32)),
            "operators of the model: Lgamma",
        ),
        (
            "saved",
            lambda path: save_function(path, lambda a: a * 2, a=(None, tf.float32)),
            "rank of a. Give --example-inputs",
        ),
    ],
)
def test_a_bad_source_gets_one_line_and_changes_nothing(upwell_here, tmp_path, name, write, message):
    write(tmp_path / name)
    before = snapshot(tmp_path)
    result = upwell_here("export", tmp_path / name, "--name=net", "--repository", tmp_path / "models")
    assert result.returncode == 1
    assert re.fullmatch(f"upwell export: .*{message}.* The repository is unchanged.\n", result.stderr)
    assert snapshot(tmp_path) == before
