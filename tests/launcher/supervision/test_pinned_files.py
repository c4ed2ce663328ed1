import asyncio
import os
import shutil

import pytest

from phalanx_launcher.supervision.pinned_files import FilesChangedError, PinnedFiles, shard_files
from phalanx_shard.options import ShardOptions


async def pinned(paths):
    files = PinnedFiles(paths)
    await asyncio.wrap_future(files._digests)
    return files


async def test_contents_decide_and_a_file_can_be_put_back(tmp_path):
    (path := tmp_path / "weights").write_bytes(b"old")
    files, first = await pinned([path, tmp_path / "index"]), path.stat()
    os.utime(path, (1, 1))
    await files.check()
    (other := tmp_path / "other").write_bytes(b"new")
    os.utime(other, ns=(first.st_atime_ns, first.st_mtime_ns))  # as `cp -p` would
    for change in (lambda: other.replace(path), path.unlink):
        change()
        with pytest.raises(FilesChangedError, match=f"files have changed since the server started .{path}."):
            await files.check()
        path.write_bytes(b"old")
        await files.check()
    (tmp_path / "index").touch()
    assert await files.changed() == [str(tmp_path / "index")]


def test_all_that_shards_read_is_pinned(tiny_llama, tiny_adapters, tmp_path):
    draft, adapter = shutil.copytree(tiny_llama, tmp_path / "draft"), next(iter(tiny_adapters.values()))
    (draft / "model.safetensors").unlink()  # as on the launcher's host in a cluster
    paths = shard_files(ShardOptions(model_path=tiny_llama, draft_path=draft, adapters=[("tuned", adapter)]))
    wanted = [tiny_llama / "model.safetensors", tiny_llama / "config.json", draft / "config.json"]
    assert {*wanted, adapter / "adapter_model.safetensors"} <= set(paths)
    assert draft / "model.safetensors" not in paths and tiny_llama / "README.md" not in paths
