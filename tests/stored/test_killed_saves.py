"""Wherever a save is killed, its folder holds one whole model, and the next save clears up."""

import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
import torch

from sonic import SonicError
from sonic.io.checkpoint import read
from sonic.io.model_folder import (
    CONFIG,
    GENERATION,
    MANIFEST,
    current_file,
    find_model,
    read_config,
)
from sonic.models.checkpoints.reading import ModelCheckpoint
from sonic.models.checkpoints.writing import write_saved_model

CHANGES = ("open", "os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.chmod")

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="needs fork"),
    pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning"),
]


def save(folder, number, names=(CONFIG, GENERATION)):
    configs = dict.fromkeys(names, f'{{"model_type": "test", "number": {number}}}')
    write_saved_model(folder, [], {"number": torch.tensor(number)}, {}, configs)


def number_in(folder, names=(CONFIG, GENERATION)):
    """Fails unless the weights and the configs come from one save."""
    archive = ModelCheckpoint.open(find_model(folder, with_weights=True), ["number"], str)
    number = int(read(archive.tensors["number"]))
    files = {CONFIG: folder / CONFIG, GENERATION: current_file(folder, GENERATION)}
    assert [read_config(files[name])["number"] for name in names] == [number] * len(names)
    return number


def is_killed(step, *arguments):
    """Saves in a child, which is killed as it is about to touch a file for the `step`-th time."""
    if (child := os.fork()) == 0:
        steps, status = count(), 1

        def kill(event, _):
            if event in CHANGES and next(steps) == step:
                os.kill(os.getpid(), signal.SIGKILL)

        try:
            sys.addaudithook(kill)
            save(*arguments)
            status = 0
        finally:
            os._exit(status)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


def assert_tidy(folder, names=(CONFIG, GENERATION)):
    data = read_config(folder / MANIFEST)["folder"]
    assert {file.name for file in folder.iterdir()} == {MANIFEST, data, *names}
    assert all(file.is_file() for file in (folder / data).iterdir())


@pytest.mark.parametrize("names", [(), (CONFIG, GENERATION)])
def test_a_kill_at_any_step_leaves_the_old_model_or_the_new(names, tmp_path):
    found = []
    for step in count():
        save(tmp_path, 1, names)
        assert_tidy(tmp_path, names)
        was_killed = is_killed(step, tmp_path, 2, names)
        found.append(number_in(tmp_path, names))
        if not was_killed:
            break
    assert found == sorted(found)
    assert min(found.count(1), found.count(2)) > 3


@pytest.mark.slow
def test_kills_in_a_row_leave_one_whole_model_and_no_pile_of_data(tmp_path):
    save(tmp_path, last := 0)
    for number in count(1):
        was_killed = is_killed(number, tmp_path, number)
        found = number_in(tmp_path)
        assert found in (last, number)
        assert len(list(tmp_path.glob("sonic-*/"))) <= 2
        last = found
        if not was_killed:
            break


def test_savers_to_one_folder_take_turns(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: save(tmp_path, number), range(24)))
    assert number_in(tmp_path) in range(24)
    assert_tidy(tmp_path)


def test_a_model_without_configs_does_not_inherit_those_of_the_last(tmp_path):
    save(tmp_path, 1)
    save(tmp_path, 2, ())
    assert_tidy(tmp_path, ())


def test_files_of_the_users_own_are_never_lost(tmp_path):
    (tmp_path / CONFIG).write_text('{"epochs": 3}')
    with pytest.raises(SonicError, match="saving would replace it"):
        save(tmp_path, 1)
    save(tmp_path, 1, ())
    (note := next(tmp_path.glob("sonic-*/")) / "notes.txt").write_text("mine")
    save(tmp_path, 2, ())
    assert (note.read_text(), read_config(tmp_path / CONFIG)) == ("mine", {"epochs": 3})
