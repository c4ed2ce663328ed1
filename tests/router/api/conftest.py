from types import SimpleNamespace

import grpc
import httpx
import pytest
from anyio.from_thread import start_blocking_portal

from tests.support import tensor_models
from tests.support.tensor_router import tensor_router


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """The usual tensor models, and those that only the protocols' tests need."""
    root = tensor_models.write_repository(tmp_path_factory.mktemp("repository"))
    tensor_models.write_types(root / "types/1")
    tensor_models.write_scale(root / "overloaded/1", 1)
    tensor_models.write_config(root / "overloaded", max_wait_ms=0, max_queue_ms=1e-9)
    tensor_models.write_config(root / "lookup", labels=["low", "high"])
    with (
        start_blocking_portal() as portal,  # a loop of its own, so that the router can outlive a test
        portal.wrap_async_context_manager(tensor_router(root)) as router,
        grpc.insecure_channel(router.address) as channel,
        httpx.Client(base_url=router.http.base_url, timeout=60) as http,
    ):

        def ask(path, request, kind, **options):
            return channel.unary_unary(path, type(request).SerializeToString, kind.FromString)(request, **options)

        def refusal(path, request):
            with pytest.raises(grpc.RpcError) as caught:
                ask(path, request, type(request))
            return f"{caught.value.code().name}: {caught.value.details()}"

        yield SimpleNamespace(channel=channel, http=http, ask=ask, refusal=refusal)
