"""Runs model.pt2 (torch.export) and model.pt (TorchScript). numpy has no bfloat16, so callers see float32."""

import json
import re
import warnings
import zipfile
from abc import abstractmethod
from collections import namedtuple
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind, TensorArgument
from torch.export.passes import move_to_device_pass
from torch.utils import _pytree as pytree  # an export is described in these trees, which have no public module

from phalanx.internal.errors import FatalError
from phalanx.internal.tensors import ANY_SIZE, DTYPES, Arrays, DType, TensorSpec
from phalanx_shard.tensor_worker.runtime import Runtime


class _TorchModel(Runtime):
    def __init__(self, path: Path, device: str, num_threads: int) -> None:
        torch.set_num_threads(num_threads)
        self._device = torch.device(device)
        try:
            with zipfile.ZipFile(path) as archive:
                damaged = archive.testzip()  # torch does not check what it reads
        except zipfile.BadZipFile as error:
            raise FatalError(f"{path.name} is not a complete archive, as torch saves them") from error
        if damaged:
            raise FatalError(f"{path.name} is damaged: {damaged} does not match its checksum")
        with warnings.catch_warnings(action="ignore"):  # of deprecation, and of weights that are read-only
            self._load(path)

    @abstractmethod
    def _load(self, path: Path) -> None: ...

    @abstractmethod
    def _call(self, inputs: Mapping[str, torch.Tensor]) -> Any: ...

    def run(self, inputs: Arrays, output_names: Collection[str] = ()) -> Arrays:
        try:
            with torch.inference_mode():
                # Copies, since a model may write to its inputs.
                result = self._call({name: torch.tensor(array, device=self._device) for name, array in inputs.items()})
                return {
                    name: (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
                    for name, tensor in _named(result)
                    if not output_names or name in output_names
                }
        except Exception as error:
            self._check_device()
            if isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error):
                raise MemoryError(str(error)) from error
            raise

    def _check_device(self) -> None:
        """After an assertion in a kernel, such as on an index, a process can never use its GPU again."""
        if self._device.type == "cuda":
            try:
                torch.cuda.synchronize()
            except RuntimeError as error:
                raise FatalError(str(error)) from error


class ExportedModel(_TorchModel):
    def _load(self, path: Path) -> None:
        _stand_in_for_result_classes(path)
        program = move_to_device_pass(torch.export.load(path), self._device)
        signature, self._in_spec = program.graph_signature, program.call_spec.in_spec
        values = {node.name: node.meta.get("val") for node in program.graph.nodes}
        self._arguments = [spec.arg for spec in signature.input_specs if spec.kind == InputKind.USER_INPUT]
        for argument in self._arguments:
            if not isinstance(argument, TensorArgument | ConstantArgument):
                raise FatalError(f"the input {argument.name} is neither a tensor nor a constant")
        given = [values[each.name] if isinstance(each, TensorArgument) else None for each in self._arguments]
        self._names = _input_names(given, program)
        tensors = {name: value for name, value in zip(self._names, given, strict=True) if value is not None}
        self._dtypes = {name: value.dtype for name, value in tensors.items()}
        self.inputs = [_spec(name, value, program) for name, value in tensors.items()]
        leaves = [values.get(spec.arg.name) for spec in signature.output_specs if spec.kind == OutputKind.USER_OUTPUT]
        result = pytree.tree_unflatten(leaves, program.call_spec.out_spec)
        self.outputs = [_spec(name, value, program) for name, value in _named(result)]
        examples = zip(self._names, pytree.tree_leaves(program.example_inputs), strict=False)
        self.example_shapes = {name: tuple(value.shape) for name, value in examples if name}
        self._module = program.module()

    def _call(self, inputs: Mapping[str, torch.Tensor]) -> Any:
        leaves = [
            each.value if isinstance(each, ConstantArgument) else inputs[name].to(self._dtypes[name])
            for name, each in zip(self._names, self._arguments, strict=True)
        ]
        arguments, keywords = pytree.tree_unflatten(leaves, self._in_spec)
        return self._module(*arguments, **keywords)


class ScriptedModel(_TorchModel):
    def _load(self, path: Path) -> None:
        with zipfile.ZipFile(path) as archive:
            if not any(name.endswith("/constants.pkl") for name in archive.namelist()):
                raise FatalError("model.pt is not TorchScript: it takes torch.jit.save to write one")
        self._module = torch.jit.load(path, self._device).eval()
        self._floats = {each.dtype for each in self._module.parameters() if each.is_floating_point()}
        self.inputs, self.outputs = [], []
        self._absent: dict[str, None] = {}
        for argument in self._module.forward.schema.arguments[1:]:
            if str(argument.type) in ("Tensor", "Optional[Tensor]"):
                is_optional = argument.has_default_value() or str(argument.type) != "Tensor"
                self.inputs.append(TensorSpec(argument.name, optional=is_optional))
                if is_optional and not argument.has_default_value():
                    self._absent[argument.name] = None
            elif not argument.has_default_value():
                raise FatalError(f"the argument {argument.name} is a {argument.type}, and only tensors can be sent")

    def _call(self, inputs: Mapping[str, torch.Tensor]) -> Any:
        if self._floats == {torch.bfloat16}:
            inputs = {name: each.bfloat16() if each.dtype == torch.float32 else each for name, each in inputs.items()}
        return self._module(**{**self._absent, **inputs})


def _stand_in_for_result_classes(path: Path) -> None:
    """An export names the classes that the model returned, such as transformers' outputs, and they are not here."""
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if name.endswith("/models/model.json")]
        if not names:
            raise FatalError("model.pt2 holds no program that torch.export.save of torch 2.8 or later has written")
        graph = json.loads(archive.read(names[0]))["graph_module"]
    for name, fields in graph.get("treespec_namedtuple_fields", {}).items():
        pytree.register_pytree_node(
            namedtuple("Fields", fields["field_names"]),
            lambda fields: (list(fields), type(fields)),
            lambda values, kind: kind(*values),
            serialized_type_name=name,
        )
    result_types = re.findall(r'"type": "([^"]+)"', graph["module_call_graph"][0]["signature"]["out_spec"])
    for name in set(result_types) - pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE.keys():
        pytree.register_pytree_node(
            type("Fields", (dict,), {}),
            lambda fields: (list(fields.values()), list(fields)),
            # A dataclass has two lists of keys: of the fields that are set, and of the others.
            lambda values, keys: dict(zip(keys[0] if isinstance(keys[0], list) else keys, values, strict=True)),
            serialized_type_name=name,
        )


def _input_names(leaves: list[Any], program: ExportedProgram) -> list[str]:
    """As `forward` spells them, and empty for a constant. The graph's own have lost their capitals and punctuation."""
    arguments, keywords = pytree.tree_unflatten(leaves, program.call_spec.in_spec)
    call = program.module_call_graph[0].signature
    assert call is not None
    by_name = dict(zip(call.forward_arg_names or (), arguments, strict=False)) | keywords
    names = {id(tensor): name for name, tensor in _named(by_name)}
    return ["" if leaf is None else names[id(leaf)] for leaf in leaves]


def _named(value: Any, name: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """A result's tensors: output_0, output_1 and so on, or by their keys. Nested names are joined with dots."""
    if isinstance(value, torch.Tensor):
        yield name or "output_0", value
    elif isinstance(value, Mapping | tuple | list):
        fields = value._asdict() if hasattr(value, "_asdict") else value
        prefix = f"{name}." if name else "" if isinstance(fields, Mapping) else "output_"
        for key, each in fields.items() if isinstance(fields, Mapping) else enumerate(fields):
            yield from _named(each, f"{prefix}{key}")


def _spec(name: str, value: torch.Tensor, program: ExportedProgram) -> TensorSpec:
    return TensorSpec(name, _dtype(name, value.dtype), tuple(_sizes(size, program) for size in value.shape))


def _dtype(name: str, dtype: torch.dtype) -> DType:
    key = "float32" if dtype == torch.bfloat16 else str(dtype).removeprefix("torch.")
    if key not in DTYPES:
        raise FatalError(f"{name} is of type {key}, which cannot be served")
    return DTYPES[key]


def _sizes(size: int | torch.SymInt, program: ExportedProgram) -> range:
    if isinstance(size, int):
        return range(size, size + 1)
    if (bounds := program.range_constraints.get(size.node.expr)) is None:
        return ANY_SIZE
    # torch records a least size of 2 where it has merely not traced 0 and 1, and then accepts them.
    least = int(bounds.lower) if bounds.lower > 2 else 0
    return range(least, int(bounds.upper) + 1 if bounds.upper < ANY_SIZE[-1] else ANY_SIZE.stop)
