import os

import pytest

from sonic import SonicError
from sonic.core.files import check_version, write_atomically


def test_an_interrupted_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    path = tmp_path / "plan.json"
    write_atomically(path, "old")

    def interrupt(descriptor):
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        write_atomically(path, "new")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_a_rewrite_keeps_links_and_permissions(tmp_path):
    path, link = tmp_path / "plan.json", tmp_path / "latest.json"
    path.touch(0o600)
    link.symlink_to(path)
    write_atomically(link, "new")
    assert path.read_text() == "new"
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write_atomically(pipe, "new")
        assert reader.read() == "new"
    assert pipe.is_fifo()


def test_a_path_may_start_at_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write_atomically("~/plan.json", "new")
    assert (tmp_path / "plan.json").read_text() == "new"


@pytest.mark.parametrize("path", [None, 3, "a\0b", "\ud800", "a" * 300])
def test_what_cannot_name_a_file_is_refused(path):
    with pytest.raises(SonicError, match=r"is not a path|too long"):
        write_atomically(path, "")


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(SonicError, match=r"nowhere.*No such file"):
        write_atomically(tmp_path / "nowhere" / "plan.json", "")


@pytest.mark.parametrize(
    ("found", "complaint"), [(None, "no version"), ("1", "'1'"), (True, "True"), (3, "Upgrade")]
)
def test_only_a_known_version_is_read(found, complaint):
    with pytest.raises(SonicError, match=complaint):
        check_version(found, newest=2, kind="plan", where="p.json")
