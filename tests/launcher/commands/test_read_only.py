"""A container whose file system is read-only."""

import errno
import os
import tempfile

import pytest

from phalanx.internal.errors import FatalError
from phalanx_launcher.artifacts import download
from phalanx_launcher.commands import cli


def test_sockets_go_to_shared_memory_if_nothing_else_is_writable(monkeypatch):
    monkeypatch.setenv("TMPDIR", "/dev/null")
    monkeypatch.setattr(tempfile, "tempdir", None)
    monkeypatch.setattr(tempfile, "_candidate_tempdir_list", lambda: [os.environ["TMPDIR"]])
    with monkeypatch.context() as patch, pytest.raises(FatalError, match="set TMPDIR"):
        patch.setattr(os, "access", lambda *_: False)
        cli._find_temporary_directory()
    cli._find_temporary_directory()
    assert tempfile.gettempdir() == "/dev/shm"


def test_a_download_says_how_to_move_the_cache():
    with pytest.raises(FatalError, match=r"Read-only.*HF_HOME"), download._explained("owner/model", None):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))
