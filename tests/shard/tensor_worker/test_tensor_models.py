"""Loading and warming up the three formats, without a process or a socket."""

from collections import namedtuple
from unittest import mock

import numpy as np
import pytest
import torch
from torch.export import Dim

from phalanx.internal.errors import FatalError
from phalanx.internal.tensors import ANY_SIZE, BYTES, decode, encode
from phalanx_router.tensor_models.config import TensorModelConfig
from phalanx_shard.tensor_worker import server, warm_up
from tests.support import tensor_models as models


def load(directory, **keys):
    config = TensorModelConfig(threads=torch.get_num_threads(), **keys)
    model = server.load(config.for_worker("model/1", next(directory.iterdir()), "cpu"))
    return model, warm_up.prepare(model, config.max_batch_size, config.warm_up, config.independent_rows)


def described(specs):
    return {spec.name: (spec.dtype and spec.dtype.name, spec.shape) for spec in specs}


class Pair(torch.nn.Module):
    def forward(self, x, bias: torch.Tensor | None = None, scale: float = 2.0):
        return (x * scale if bias is None else x + bias), x.sum(1)


class Double(torch.nn.Module):
    def forward(self, x):
        return 2 * x


def test_an_exported_model_describes_itself_and_gives_its_own_values(tmp_path):
    model, max_rows = load(models.write_ranker(tmp_path / "1"), max_batch_size=500)
    assert described(model.inputs) == {"features": ("float32", (-1, 4)), "item": ("int64", (-1,))}
    assert described(model.outputs) == {"score": ("float32", (-1, 1)), "classes": ("float32", (-1, 3))}
    assert max_rows == 100
    inputs = {"features": np.ones((1, 4), "float32"), "item": np.array([7])}
    np.testing.assert_equal(model.run(inputs), models.run_directly(models.ranker(), **inputs))
    assert list(model.run(inputs, ["classes"])) == ["classes"]


def test_an_export_with_a_fixed_batch_is_never_merged(tmp_path):
    model, max_rows = load(models.write_exported(tmp_path / "1", Double(), (torch.ones(4, 2),), {"x": None}))
    assert (described(model.inputs), max_rows) == ({"x": ("float32", (4, 2))}, 0)


def test_nested_inputs_constants_bfloat16_and_classes_that_only_the_exporter_knew(tmp_path):
    Scores = namedtuple("Scores", "low high")
    torch.utils._pytree._register_namedtuple(Scores, serialized_type_name="elsewhere.Scores")

    class Nested(torch.nn.Module):
        def forward(self, user, step):
            return Scores(user["Age"] - step, user["Age"] + step)

    examples = ({"Age": torch.ones(4, 5, dtype=torch.bfloat16)}, 1)
    models.write_exported(tmp_path / "1", Nested(), examples, ({"Age": {0: Dim("n"), 1: Dim("l", min=3, max=9)}}, None))
    torch.utils._pytree._deregister_pytree_node(Scores)
    model, max_rows = load(tmp_path / "1")
    assert [(spec.name, spec.ranges) for spec in model.inputs] == [("user.Age", (ANY_SIZE, range(3, 10)))]
    outputs = model.run({"user.Age": np.full((1, 3), 5, "float32")})
    np.testing.assert_equal(outputs, {"low": [[4] * 3], "high": [[6] * 3]})
    assert outputs["low"].dtype == "float32"
    assert max_rows == 64


def test_an_exports_inputs_are_spelled_as_in_forward(tmp_path):
    class Spelled(torch.nn.Module):
        def forward(self, X, *, scale, userId):
            return X * scale - userId

    program = torch.export.export(Spelled(), (torch.ones(2),), {"userId": torch.ones(2), "scale": 3})
    torch.export.save(program, tmp_path / "model.pt2")
    model, _ = load(tmp_path)
    assert model.example_shapes == {"X": (2,), "userId": (2,)}
    np.testing.assert_equal(model.run({"X": np.float32([1, 2]), "userId": np.float32([1, 1])}), {"output_0": [2, 5]})


def test_a_transformers_model_is_served_under_its_own_output_names(tmp_path):
    from transformers import BertConfig, BertForSequenceClassification

    config = BertConfig(vocab_size=9, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8)
    module, ids = BertForSequenceClassification(config).eval(), torch.tensor([[1, 2, 3], [4, 5, 6]])
    expected, directory = module(ids), models.write_exported(tmp_path / "1", module, (ids,))
    with mock.patch.dict(known := torch.utils._pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE):
        del known["transformers.modeling_outputs.SequenceClassifierOutput"]  # as in a worker
        model, max_rows = load(directory)
    np.testing.assert_allclose(model.run({"input_ids": ids.numpy()})["logits"], expected.logits.detach(), atol=1e-6)
    assert max_rows == 64


def test_torchscript_has_only_names_until_the_config_says_more(tmp_path, caplog):
    model, max_rows = load(models.write_scripted(tmp_path / "pair", Pair()))
    assert [(spec.name, spec.optional) for spec in model.inputs] == [("x", False), ("bias", True)]
    assert (model.outputs, max_rows) == ([], 0)
    assert "without a dtype and shape for `x`" in caplog.text
    np.testing.assert_equal(model.run({"x": np.array([[1, 2]])}), {"output_0": [[2, 4]], "output_1": [3]})

    inputs = {"x": {"name": "features", "dtype": "float32", "shape": [-1, 2]}}
    model, max_rows = load(models.write_scripted(tmp_path / "1", Double()), inputs=inputs, outputs={"output_0": "y"})
    assert described(model.inputs) == {"features": ("float32", (-1, 2))}
    assert (described(model.outputs), max_rows) == ({"y": ("float32", None)}, 64)
    np.testing.assert_equal(model.run({"features": np.ones((1, 2), "float32")}, ["y"]), {"y": [[2, 2]]})


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("y = Softmax <axis = 0> (x)", "changes with the other rows"),
        ("y = CumSum(x, first)", "changes with the other rows"),
        ("y = RandomUniformLike(x)", "from run to run"),
        ("q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z)", "changes with the other rows"),
        ("n = Size(x) f = Cast <to = 1> (n) y = Div(x, f)", "changes with the other rows"),
        ("y = ReduceMean(x)", "no row for each"),
        ("t = Transpose(x) y = MatMul(x, t)", "no row for each"),
        ("y = Reshape(x, one_row)", "failed on a batch"),
    ],
)
def test_models_whose_rows_are_not_independent_are_not_merged(tmp_path, caplog, body, reason):
    text = f"m (float[N, 3] x) => (float[A, B] y) <int64 first = {{0}}, int64[2] one_row = {{1, 3}}> {{ {body} }}"
    directory = models.write_onnx(tmp_path / "1", text)
    assert load(directory)[1] == 0
    assert reason in caplog.text
    assert load(directory, independent_rows=True)[1] == 64


def test_a_failed_warm_up_fails_the_version_unless_sizes_were_guessed(tmp_path, caplog):
    text = "m (float[N, {}] x) => (float[A, B] y) <int64[2] shape = {{-1, 7}}> {{ y = Reshape(x, shape) }}"
    with pytest.raises(FatalError, match="failed on invented inputs"):
        load(broken := models.write_onnx(tmp_path / "1", text.format(3)))
    assert load(broken, warm_up=False)[1] == 0
    assert load(vague := models.write_onnx(tmp_path / "2", text.format("L")))[1] == 0
    assert "guessed sizes" in caplog.text
    assert load(vague, inputs={"x": {"shape": [-1, 7]}})[1] == 64


def test_strings_survive_the_model_and_the_socket(tmp_path):
    model, max_rows = load(models.write_echo(tmp_path / "1", "string"))
    strings = np.array([["é".encode(), b""], [b"a b", b"c"]], BYTES)
    assert decode(encode(model.run(decode(encode({"x": strings})))))["y"].tolist() == strings.tolist()
    assert max_rows == 64


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"inputs": {"z": {}}}, "'inputs' has 'z', but the model's inputs are x"),
        ({"inputs": {"x": {"dtype": "float64"}}}, "'inputs.x.dtype' is float64, but the model takes float32"),
        ({"inputs": {"x": {"shape": [3]}}}, r"'inputs.x.shape' is \[3\], which the model's \[-1, 3\] rules out"),
        ({"outputs": {"z": "a"}}, "'outputs' has 'z', but the model's outputs are y, total"),
        ({"outputs": {"y": "total"}}, "two outputs would be called 'total'"),
    ],
)
def test_a_config_that_contradicts_the_model_is_refused(tmp_path, keys, message):
    with pytest.raises(FatalError, match=message):
        load(models.write_scale(tmp_path / "1", 2), **keys)


def test_files_that_are_cut_short_damaged_or_of_another_kind_say_so(tmp_path):
    path = models.write_scripted(tmp_path / "1", layer := torch.nn.Linear(4, 4)) / "model.pt"
    whole, weights = path.read_bytes(), layer.weight.detach().numpy().tobytes()
    for content, message in [(whole[:500], "not a complete"), (whole.replace(weights, bytes(64)), "is damaged")]:
        path.write_bytes(content)
        with pytest.raises(FatalError, match=message):
            load(path.parent)
    torch.save(layer.state_dict(), path)
    with pytest.raises(FatalError, match="not TorchScript"):
        load(path.parent)
