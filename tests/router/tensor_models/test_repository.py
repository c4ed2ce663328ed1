import asyncio
import shutil

import pytest
from prometheus_client import generate_latest

from phalanx.internal.errors import FatalError
from phalanx_router import errors
from phalanx_router.tensor_models.config import parse_config
from tests.support.fake_shard import eventually
from tests.support.tensor_models import write_config, write_scale
from tests.support.tensor_router import tensor_router


async def factor(router, version=None, name="scale"):
    return (await router.infer(name, version, x=[[1, 0, 0]]))["total"][0]


def states(router):
    return {status.number: status.state.value for status in router.model("scale").statuses()}


def problem(router, name="scale"):
    return router.model(name).problem


async def test_versions_sort_as_numbers_and_other_directories_are_ignored(router, root):
    for name, value in [("9", 9), ("0010", 10), ("latest", 0), (".11", 0), ("12.tmp", 0), ("²", 0), ("9" * 20, 0)]:
        write_scale(root / "scale" / name, value)
    write_scale(root / ".hidden/1", 0)
    (root / "README").touch()
    await router.poll()
    assert (await factor(router), await factor(router, "10")) == (10, 10)
    assert router.names() == ["lookup", "scale"]
    for version in (1, 9, "latest", -1):
        with pytest.raises(errors.UnknownVersionError, match="it serves 10"):
            await factor(router, version)
    with pytest.raises(errors.UnknownModelError, match="this server has lookup, scale"):
        await factor(router, name="other")


async def test_a_time_is_a_version_as_in_navi(router, root):
    for value, name in enumerate(["2024-03-01T11:00:00+02:00", "2024-03-01T10:00:00.007Z", "2024-13-01T10:00:00Z"]):
        write_scale(root / "scale" / name, value)
    await router.poll()
    assert (await factor(router), await factor(router, 1709287200007)) == (1, 1)


async def test_a_worker_restarts_though_its_directory_has_gained_a_file_or_a_link(router, root):
    (root / "scale/1/NOTES").touch()
    (root / "backup").hardlink_to(root / "scale/1/model.onnx")
    router.host.crash("scale/1")
    assert (await factor(router), problem(router)) == (1, "")


async def test_the_old_version_serves_until_the_new_is_warm_and_its_own_requests_have_ended(router, root):
    write_scale(root / "scale/2", 2)
    router.host.may_load.clear()
    await router.repository.poll()
    assert states(router) == {1: "available"}  # it may still be being copied
    await router.repository.poll()
    assert (states(router), await factor(router)) == ({1: "available", 2: "loading"}, 1)
    with pytest.raises(errors.UnavailableError, match="still loading"):
        await factor(router, 2)
    router.host.may_run.clear()
    held = asyncio.create_task(factor(router))
    router.host.may_load.set()
    await eventually(lambda: states(router) == {1: "unloading", 2: "available"})
    router.host.may_run.set()
    assert (await held, await factor(router)) == (1, 2)
    await eventually(lambda: states(router)[1] == "ended")
    series = generate_latest().decode()
    assert 'model="scale",version="2"' in series and 'model="scale",version="1"' not in series
    assert 'phalanx_tensor_default_version{model="scale"} 2.0' in series


async def test_a_half_copied_version_shows_in_the_status_and_loads_once_it_is_whole(router, root):
    path = write_scale(root / "scale/2", 2) / "model.onnx"
    whole = path.read_bytes()
    path.write_bytes(whole[:50])
    (root / "scale/3").mkdir()
    await router.poll()
    await router.poll()
    _, second, third = router.model("scale").statuses()
    assert "cannot load model.onnx" in second.error and "has none of model.pt2" in third.error
    assert (await factor(router), router.host.started.count("scale/2")) == (1, 1)
    path.write_bytes(whole)
    shutil.rmtree(root / "scale/3")
    await router.poll()
    assert (await factor(router), problem(router)) == (2, "")


async def test_a_version_that_is_overwritten_is_reloaded_beside_itself(router, root, tmp_path):
    (root / "scale/1/model.onnx").write_bytes(b"broken")
    await router.poll()
    assert (await factor(router), states(router)) == (1, {1: "available"})
    assert "cannot load" in problem(router)
    shutil.copy(write_scale(tmp_path / "other", 5) / "model.onnx", root / "scale/1")
    await router.poll()
    assert (await factor(router), problem(router)) == (5, "")


async def test_removing_the_newest_rolls_back_and_removing_the_last_changes_nothing(router, root):
    write_scale(root / "scale/2", 2)
    await router.poll()
    shutil.rmtree(root / "scale/2")
    await router.poll()
    assert await factor(router) == 1
    shutil.rmtree(root / "scale/1")
    await router.poll()
    assert await factor(router) == 1
    assert "has no version" in problem(router)


async def test_pinning_and_keeping(router, root):
    for number in (2, 3):
        write_scale(root / f"scale/{number}", number)
    for keys, default, available, complaint in [
        ({"keep_versions": 2}, 3, [2, 3], ""),
        ({"keep_versions": 2, "version": 1}, 1, [1, 3], ""),
        ({"version": 7}, 1, [1, 3], "scale/config.yaml pins version 7, which is absent"),
        ({"version": "two"}, 1, [1, 3], "scale/config.yaml: 'version' is invalid: Input should be a valid integer"),
        ({"version": 2}, 2, [2], ""),
        ({"version": 2, "outputs": {"z": "a"}}, 2, [2], "version 2: config.yaml: 'outputs' has 'z', but the model's"),
        ({"version": 2}, 2, [2], ""),
    ]:
        write_config(root / "scale", **keys)
        await router.poll()
        assert await factor(router) == default
        assert [each.version for each in router.model("scale").available] == available
        assert problem(router).startswith(complaint) if complaint else not problem(router)
    assert router.host.started.count("scale/3") == 1


async def test_models_come_and_go_but_not_when_the_repository_cannot_be_read(router, root):
    write_scale(root / "new/1", 7)
    shutil.rmtree(root / "scale")
    await router.poll()
    root.rename(root.with_name("unmounted"))
    await router.poll()
    assert (router.names(), await factor(router, name="new")) == (["lookup", "new"], 7)
    await eventually(lambda: 'model="scale"' not in generate_latest().decode())


async def test_a_version_that_uses_up_its_restarts_gives_way_to_the_one_before(root):
    write_scale(root / "scale/2", 2)
    async with tensor_router(root, max_restarts=0) as router:
        router.host.crash("scale/2")
        await eventually(lambda: states(router) == {1: "available", 2: "ended"})
        assert (await factor(router), await router.registry.is_ready()) == (1, True)
        assert "it crashed; giving up" in problem(router)


async def test_a_server_with_only_broken_models_is_not_ready_and_says_why(root):
    shutil.rmtree(root / "lookup")
    (root / "scale/config.yaml").write_text("max_batch: 8")
    async with tensor_router(root) as router:
        assert (await router.http.get("/health")).status_code == 503
        with pytest.raises(errors.UnavailableError, match=r"scale/config.yaml: there is no key 'max_batch'"):
            await factor(router)
        write_config(root / "scale")
        await router.poll()
        assert (await router.http.get("/health")).status_code == 200
        reply = await router.http.post("/generate", json={"inputs": "Hello"})
        assert (reply.status_code, "no language model" in reply.text) == (404, True)


async def test_a_name_of_the_language_model_is_not_served(root, caplog):
    async with tensor_router(root, language_model_names=["scale"]) as router:
        assert router.names() == ["lookup"]
        assert "the language model has that name" in caplog.text


async def test_a_new_router_remembers_what_was_unloaded_and_the_last_good_config(root, tmp_path):
    write_scale(root / "scale/2", 2)
    write_config(root / "scale", version=1)
    async with tensor_router(root, memory=tmp_path) as router:
        router.repository.unload("lookup")
    (root / "scale/config.yaml").write_text("version: [")
    async with tensor_router(root, memory=tmp_path) as router:
        assert ("lookup" in router.names(), await factor(router)) == (False, 1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_as_editors_save_it(encoding):
    config = parse_config("# pinned\r\nversion: 010  \r\n\r\nmax_wait_ms: 1e1\r\n".encode(encoding), "config.yaml")
    assert (config.version, config.max_wait_ms) == (10, 10)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version: 1\nversion: 2", "`version` is given twice"),
        (b"[version]: 1", "unhashable key"),
        (b"inputs:\n\tx: {}", "in line 2"),
        (b"version:1", "must hold lines of `key: value`"),
        (b"# caf\xe9\n", "not valid YAML"),
        (b"max_batch_size: 0", "'max_batch_size' is invalid"),
        (b"max_queue_ms: 1", "'max_wait_ms' must be less than 'max_queue_ms'"),
        (b"max_wait_ms: .nan", "'max_wait_ms' is invalid"),
        (b"inputs: {x: {dtype: float}}", "'inputs.x.dtype' is invalid.*float32"),
    ],
)
def test_a_bad_config_names_the_cause(content, message):
    with pytest.raises(FatalError, match=f"^a/config.yaml.*{message}"):
        parse_config(content, "a/config.yaml")


async def test_management_is_off_by_default_but_status_is_not(router):
    assert (await router.http.post("/models?url=scale")).status_code == 403
    assert (await router.http.delete("/models/scale")).status_code == 403
    card = {"modelName": "scale", "modelUrl": "scale", "version": "1"}
    assert (await router.http.get("/models")).json()["models"][1] == {**card, "status": "READY"}
    (described,) = (await router.http.get("/models/scale/1")).json()
    assert described["models"] == [{**card, "status": "Healthy", "batchSize": 64, "queueSize": 1024}]
    for path in ("/models/other", "/models/scale/2"):
        assert (await router.http.get(path)).status_code == 404


async def test_management_loads_and_unloads_inside_the_repository_only(root, tmp_path):
    async with tensor_router(root, model_management=True) as router:
        http = router.http
        for url in ("scale", str(root / "scale"), (root / "scale").as_uri() + "/"):
            assert (await http.delete("/models/scale")).status_code == 200
            await router.poll()
            assert (await http.delete("/models/scale")).status_code == 404
            assert (await http.post("/models", params={"url": url, "model_name": "scale"})).status_code == 200
            assert await factor(router) == 1
        write_scale(tmp_path / "outside/1", 1)
        (root / "link").symlink_to(tmp_path / "outside")
        for url in ("link", "..", "../outside", f"{root}/../outside", f"file://{root}/%2e%2e", "s3://a/b", "", "a\0"):
            assert (await http.post("/models", json={"url": url})).status_code == 422, url
        for query, status in [("url=absent", 404), ("url=scale&model_name=b", 422), ("url=scale&batch_size=2", 422)]:
            assert (await http.post(f"/models?{query}")).status_code == status
        assert (await http.post("/models", json={"url": "a" * 5000})).status_code == 404
        (root / "scale/2").mkdir()
        reply = await http.post("/models?url=scale")
        assert (reply.status_code, reply.json()["message"].endswith("version 1 serves")) == (500, True)
        write_scale(root / "scale/3", 3)
        assert (await http.post("/models?url=scale&synchronous=false")).status_code == 202
        await eventually(lambda: states(router)[3] == "available")


async def test_a_worker_that_dies_twice_while_loading_fails_its_version(router, root):
    write_scale(root / "scale/2", 2)
    router.host.may_load.clear()
    polling = asyncio.create_task(router.poll())
    for tries in (1, 2):
        await eventually(lambda: router.host.started.count("scale/2") == tries)  # noqa: B023
        router.host.crash("scale/2")
    await polling
    assert (await factor(router), problem(router)) == (1, "version 2: it crashed")


async def test_a_worker_is_not_restarted_on_files_that_have_changed(router, root, tmp_path, caplog):
    shutil.copy(write_scale(tmp_path / "other", 5) / "model.onnx", root / "scale/1")
    router.host.crash("scale/1")
    with pytest.raises(errors.UnavailableError, match="its files have changed"):
        await factor(router)
    assert "not restarting the worker of scale/1: it crashed" in caplog.text


async def test_a_server_that_is_closing_is_unavailable_whatever_a_request_names(router):
    await router.registry.drain()
    await router.repository.aclose()
    for name, version in (("scale", 1), ("scale", None), ("other", None)):
        with pytest.raises(errors.UnavailableError, match="shutting down"):
            await factor(router, version, name)
