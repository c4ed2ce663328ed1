"""TEI's request bodies. Each also takes a `model`, for a server that has several."""

from typing import Annotated, Literal, cast

from pydantic import Field, StrictInt

from phalanx_router.api.common.fields import FAIL_FAST, Fields, Strings, TokenIds, hint
from phalanx_router.errors import InvalidRequestError
from phalanx_router.pooling.scores import Aggregation
from phalanx_router.pooling.types import InputOptions, Pair, PoolingInput


class Truncation(Fields):
    truncate: bool | None = Field(default=None, description="Unset is the server's --auto-truncate.")
    truncation_direction: Literal["right", "left", "Right", "Left"] = "right"
    prompt_name: str | None = Field(default=None, description="One of the model's sentence-transformers prompts.")

    def options(self, field: str) -> InputOptions:
        cut: Literal["right", "left"] = "left" if self.truncation_direction.lower() == "left" else "right"
        return InputOptions(field, self.truncate, cut, self.prompt_name)


class NoParameters(Fields):
    pass


class EmbedBody(Truncation):
    model: str = ""
    inputs: str | TokenIds | Annotated[list[str | TokenIds], FAIL_FAST] = Field(examples=["A cat sat on the mat."])
    normalize: bool = True
    dimensions: StrictInt | None = None
    encoding_format: Literal["float"] = hint("float")
    parameters: NoParameters = hint(NoParameters())

    @property
    def listed(self) -> list[PoolingInput]:
        if isinstance(self.inputs, str) or (self.inputs and isinstance(self.inputs[0], int)):
            return [cast(PoolingInput, self.inputs)]
        return cast(list[PoolingInput], self.inputs)


class Sentences(Fields):
    source_sentence: str
    sentences: Strings


class SimilarityBody(Fields):
    model: str = ""
    inputs: Sentences
    parameters: Truncation = Truncation()


class RankTextsBody(Truncation):
    model: str = ""
    query: str
    texts: Strings
    raw_scores: bool = False
    return_text: bool = False
    top_n: Annotated[StrictInt, Field(ge=1)] | None = Field(default=None, description="LiteLLM sends this.")


class PipelineParameters(Fields):
    top_k: Annotated[StrictInt, Field(ge=1)] | None = None
    function_to_apply: Literal["sigmoid", "softmax", "none"] | None = None
    aggregation_strategy: Aggregation | None = Field(default=None, description="For entities. Unset is simple.")
    ignore_labels: Strings | None = Field(default=None, description="For entities. Unset is O.")


class PredictTextsBody(Truncation):
    model: str = ""
    inputs: str | Strings | Annotated[list[Strings], FAIL_FAST] = Field(
        description="A text, a pair of texts, or a batch of lists that each have one or two.", examples=["I like it."]
    )
    raw_scores: bool = False
    parameters: PipelineParameters = PipelineParameters()

    def listed(self, strings_are_batch: bool) -> tuple[list[PoolingInput], bool]:
        """The inputs, and whether they came as a batch."""
        if isinstance(self.inputs, str):
            return [self.inputs], False
        texts = [each for each in self.inputs if isinstance(each, str)]
        if texts and strings_are_batch:
            return list(texts), True
        groups = [texts] if texts else [each for each in self.inputs if isinstance(each, list)]
        if not all(1 <= len(each) <= 2 for each in groups):
            raise InvalidRequestError("inputs", 'must be a text, a pair, or a batch such as [["a"], ["b"], ["c", "d"]]')
        return [Pair(*each) if len(each) == 2 else each[0] for each in groups], not texts
