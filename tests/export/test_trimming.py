import numpy as np
import onnx
import onnxruntime
import pytest
import transformers

from tests.export.sources import write_encoder
from upwell_export import export


@pytest.mark.parametrize(
    ("auto_class", "family", "lengths"),
    [
        (transformers.AutoModelForSequenceClassification, "bert", [9, 9, 9, 1, 1, 1]),
        (transformers.AutoModelForSequenceClassification, "roberta", [9, 9, 9, 1, 1, 1]),
        (transformers.AutoModel, "bert", [9] * 6),
    ],
)
def test_the_last_layer_computes_only_the_tokens_that_are_read(
    tmp_path, repository, auto_class, family, lengths
):
    """The export's own check shows that the answers stay."""
    write_encoder(tmp_path / "source", auto_class, family)
    model = onnx.load(export(tmp_path / "source", name="model", repository=repository).artifact)
    assert "SkipLayerNormalization" not in {node.op_type for node in model.graph.node}
    products = [node.output[0] for node in model.graph.node if node.op_type == "MatMul"]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in products)
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    inputs = {each.name: np.ones((2, 9), np.int64) for each in session.get_inputs()}
    assert [array.shape[1] for array in session.run(products, inputs)] == lengths
