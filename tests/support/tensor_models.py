"""Tiny tensor models whose results can be worked out by hand. A worker loads the ONNX ones in under a second."""

import warnings

import numpy as np
import onnx
import yaml

from phalanx.internal.tensors import DTYPES


def write_onnx(directory, text):
    """From ONNX's own text syntax. The directory appears whole, as a careful deployment would make it."""
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 20]> {text}')
    draft = directory.with_name(f".{directory.name}")
    draft.mkdir(parents=True)
    (draft / "model.onnx").write_bytes(model.SerializeToString())
    return draft.rename(directory)


def write_config(model_directory, **keys):
    model_directory.mkdir(parents=True, exist_ok=True)
    (model_directory / ".draft").write_text(yaml.safe_dump(keys))
    (model_directory / ".draft").rename(model_directory / "config.yaml")


def write_scale(directory, factor):
    """x float32 [-1, 3] gives y = factor * x, and total [-1] = the sum of each row of y."""
    return write_onnx(
        directory,
        f"""scale (float[N, 3] x) => (float[N, 3] y, float[N] total)
        <float factor = {{{factor}}}, int64[1] axis = {{1}}> {{
            y = Mul(x, factor)
            total = ReduceSum <keepdims = 0> (y, axis)
        }}""",
    )


def write_lookup(directory):
    """ids int64 [-1, -1] gives values = 10 * ids as float32, and fails on an id above 3."""
    return write_onnx(
        directory,
        """lookup (int64[N, L] ids) => (float[N, L] values) <float[4] table = {0, 10, 20, 30}> {
            values = Gather(table, ids)
        }""",
    )


def write_echo(directory, element_type):
    """x [-1, -1] of an ONNX type, such as string or float16, gives the same as y."""
    return write_onnx(directory, f"echo ({element_type}[N, L] x) => ({element_type}[N, L] y) {{ y = Identity(x) }}")


def write_types(directory):
    """Every type is an input of the shape [-1] under its own name, and comes back as NAME_out."""
    spelled = {name: name for name in DTYPES} | {"float32": "float", "float64": "double"}
    inputs, outputs = (", ".join(f'{spelled[name]}[N_{name}] "{name}{end}"' for name in DTYPES) for end in ("", "_out"))
    nodes = "\n".join(f'"{name}_out" = Identity("{name}")' for name in DTYPES)
    return write_onnx(directory, f"types ({inputs}) => ({outputs}) {{ {nodes} }}")


def extremes():
    """Inputs for that model: the least and the greatest value of each type."""
    numbers = {
        name: np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
        for name, dtype in DTYPES.items()
        if dtype.kind in "iuf"
    }
    arrays = {name: np.array([limits.min, limits.max], name) for name, limits in numbers.items()}
    return arrays | {"bool": np.array([False, True]), "string": np.array([b"", "🤗\0".encode()], object)}


def assert_close(outputs, expected, tolerance=1e-5):
    assert outputs.keys() == expected.keys()
    for name, array in expected.items():
        if tolerance:
            np.testing.assert_allclose(outputs[name], array, atol=tolerance, strict=True)
        else:
            np.testing.assert_array_equal(outputs[name], array, strict=True)


def ranker():
    """features float32 [-1, 4] and item int64 [-1] below 10 give a dict of score [-1, 1] and classes [-1, 3]."""
    import torch

    class Ranker(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.items, self.head = torch.nn.Embedding(10, 4), torch.nn.Linear(4, 4)

        def forward(self, features, item):
            logits = self.head(features + self.items(item))
            return {"score": logits[:, :1].sigmoid(), "classes": logits[:, 1:].softmax(-1)}

    with torch.random.fork_rng():
        torch.manual_seed(0)
        return Ranker().eval()


def write_exported(directory, module, examples, dynamic_shapes=None):
    """Unless told otherwise, the first axis of every input is the batch, of up to 100."""
    import torch

    batch = torch.export.Dim("batch", max=100)
    dynamic_shapes = tuple({0: batch} for _ in examples) if dynamic_shapes is None else dynamic_shapes
    directory.mkdir(parents=True)
    torch.export.save(torch.export.export(module, examples, dynamic_shapes=dynamic_shapes), directory / "model.pt2")
    return directory


def write_ranker(directory):
    import torch

    return write_exported(directory, ranker(), (torch.zeros(2, 4), torch.zeros(2, dtype=torch.int64)))


def write_scripted(directory, module):
    import torch

    directory.mkdir(parents=True)
    with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated
        torch.jit.save(torch.jit.script(module), directory / "model.pt")
    return directory


def run_directly(module, **inputs):
    import torch

    with torch.no_grad():
        outputs = module(**{name: torch.tensor(np.asarray(array)) for name, array in inputs.items()})
    return {name: tensor.numpy() for name, tensor in outputs.items()}


def write_repository(root):
    """What the fixture `tensor_server` serves."""
    write_scale(root / "scale/1", 2)
    write_scale(root / "scale/2", 3)
    write_config(root / "scale", keep_versions=2)
    write_lookup(root / "lookup/1")
    write_echo(root / "strings/1", "string")
    (root / "broken/1").mkdir(parents=True)
    (root / "broken/1/model.onnx").write_bytes(b"not a model")
    return root
