"""Builds the clients' requests for embeddings, reranking and classification."""

from collections.abc import Sequence
from typing import Any, Literal, TypedDict

from phalanx.v1 import encoding_pb2 as pb

Texts = str | Sequence[str]
TextsOrPairs = str | Sequence[str] | Sequence[tuple[str, str]]


class EncodingOptions(TypedDict, total=False):
    """All but `timeout`, which is in seconds, are fields of the requests in encoding.proto."""

    model: str
    truncate: bool
    timeout: float


class EmbedOptions(EncodingOptions, total=False):
    prompt_name: str
    normalize: bool
    dimensions: int


class RerankOptions(EncodingOptions, total=False):
    prompt_name: str
    top_n: int


class ClassifyOptions(EncodingOptions, total=False):
    aggregation: Literal["none", "simple", "first", "average", "max"]


def embed_request(texts: Texts, options: EmbedOptions) -> pb.EmbedRequest:
    return pb.EmbedRequest(texts=_listed(texts), **_fields(options))


def rerank_request(query: str, documents: Texts, options: RerankOptions) -> pb.RerankRequest:
    return pb.RerankRequest(query=query, documents=_listed(documents), **_fields(options))


def classify_request(inputs: TextsOrPairs, options: ClassifyOptions) -> pb.ClassifyRequest:
    request = pb.ClassifyRequest(**_fields(options))
    for each in [inputs] if isinstance(inputs, str) else inputs:
        first, *second = _listed(each)
        request.texts.append(first)
        request.text_pairs.extend(second)
    return request


def _listed(texts: Texts) -> Sequence[str]:
    return [texts] if isinstance(texts, str) else texts


def _fields(options: EncodingOptions) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name != "timeout"}
