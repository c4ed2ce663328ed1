"""TF-Serving's model specs, version statuses and signatures."""

from collections.abc import Iterable

from phalanx.internal import tfserving_pb2 as pb
from phalanx.internal.tensors import TensorSpec
from phalanx_router.api.tfserving.tensors import TYPE_OF_DTYPE
from phalanx_router.errors import InvalidRequestError, quoted
from phalanx_router.lifecycle.registry import Registry
from phalanx_router.lifecycle.served_model import State
from phalanx_router.tensor_models.tensor_model import TENSORS
from phalanx_router.tensor_models.version import TensorModelVersion

SIGNATURE_NAME = "serving_default"
_STATES = {
    State.LOADING: pb.VersionStatus.LOADING,
    State.AVAILABLE: pb.VersionStatus.AVAILABLE,
    State.UNLOADING: pb.VersionStatus.UNLOADING,
    State.ENDED: pb.VersionStatus.END,
}


def name_and_version(spec: pb.ModelSpec) -> tuple[str, int | None]:
    if not spec.name:
        raise InvalidRequestError("model_spec", "must name a model")
    if spec.version_label:
        raise InvalidRequestError("version_label", f"`{quoted(spec.version_label)}` is unknown: give a number")
    check_signature_name(spec.signature_name)
    return spec.name, spec.version.value if spec.HasField("version") else None


def check_signature_name(name: str) -> None:
    if name not in ("", SIGNATURE_NAME):
        raise InvalidRequestError("signature_name", f"`{quoted(name)}` is unknown: a model has only {SIGNATURE_NAME}")


def spec_of(version: TensorModelVersion, signature_name: str = SIGNATURE_NAME) -> pb.ModelSpec:
    spec = pb.ModelSpec(name=version.name, signature_name=signature_name)
    spec.version.value = version.version
    return spec


def status(registry: Registry, name: str, version: int | None) -> pb.GetModelStatusResponse:
    """Newest first."""
    model = registry.entry(TENSORS, name)
    statuses = [each for each in reversed(model.statuses()) if version in (None, each.number)]
    if not statuses:
        model.find(version)  # which says why there is none
    reply = pb.GetModelStatusResponse()
    for number, state, error in statuses:
        code = pb.VersionStatus.Status.UNKNOWN if error else pb.VersionStatus.Status.OK
        message = error.encode(errors="backslashreplace").decode()  # it may quote any file's name
        problem = pb.VersionStatus.Status(error_code=code, error_message=message)
        reply.model_version_status.add(version=number, state=_STATES[state], status=problem)
    return reply


def signatures(version: TensorModelVersion) -> pb.SignatureDefMap:
    def described(specs: Iterable[TensorSpec]) -> dict[str, pb.SignatureDefMap.TensorInfo]:
        return {
            spec.name: pb.SignatureDefMap.TensorInfo(
                name=spec.name,
                dtype=pb.DT_INVALID if spec.dtype is None else TYPE_OF_DTYPE[spec.dtype],
                tensor_shape=pb.Shape(
                    dim=[{"size": size} for size in spec.shape or ()], unknown_rank=spec.shape is None
                ),
            )
            for spec in specs
        }

    signature = pb.SignatureDefMap.SignatureDef(
        inputs=described(version.signature.inputs.values()),
        outputs=described(version.signature.outputs.values()),
        method_name="tensorflow/serving/predict",
    )
    return pb.SignatureDefMap(signature_def={SIGNATURE_NAME: signature})
