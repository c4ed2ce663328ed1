"""TGI's response headers: token counts and timings."""

from phalanx_router.engine.request import GenerationRequest


def stream_headers(request: GenerationRequest, inputs: str) -> dict[str, str]:
    info = request.model.info
    return {"x-compute-type": f"{info.num_shards}-{info.device}", "x-compute-characters": str(len(inputs))}


def result_headers(request: GenerationRequest, inputs: str) -> dict[str, str]:
    timings, generated = request.timings, request.ranked()[0].num_output_tokens
    inference = timings.prefill + timings.decode
    seconds = {
        "x-total-time": timings.total,
        "x-validation-time": timings.validate,
        "x-queue-time": timings.queue,
        "x-inference-time": inference,
        "x-time-per-token": inference / generated,
    }
    return {
        **stream_headers(request, inputs),
        **{name: str(int(1000 * value)) for name, value in seconds.items()},
        "x-compute-time": f"{timings.total:.6f}",
        "x-prompt-tokens": str(request.usage.input_tokens),
        "x-generated-tokens": str(generated),
    }
