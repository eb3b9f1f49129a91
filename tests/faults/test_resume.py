import os
import shutil
import signal

import pytest
from runs import PLAIN, STACKED, contents, finish, interrupt, posix_only, start, wait_for, weights

import regraft
from regraft.errors import ModelError, TrainingError

CHECKPOINT = "model-run/checkpoints/last.safetensors"


def without_seconds(history):
    return [row | {"seconds": 0} for row in history]


@pytest.mark.parametrize(
    ("settings", "after"),
    [
        (PLAIN, 1),
        (PLAIN, 3),
        (PLAIN | {"optimizer": "sgd", "find_lr": True, "keep": "loss", "patience": 2}, 2),
        (STACKED, 2),
        (STACKED | {"head": "plain", "freeze": 1}, 1),
    ],
    ids=["plain", "after the last epoch", "sgd with a sweep", "stacked", "batch norm, partly frozen"],
)
def test_resuming_gives_the_unbroken_run(shapes, out, tmp_path, settings, after):
    whole = regraft.train(shapes, tmp_path / "whole", **settings)
    interrupt(shapes, out, settings, after=after)
    assert not out.exists()
    rows = []
    resumed = regraft.train(shapes, out, resume=True, callback=rows.append, **settings)
    assert [row["epoch"] for row in rows] == list(range(after + 1, 4))
    assert weights(out) == weights(tmp_path / "whole")
    assert without_seconds(resumed.history) == without_seconds(whole.history)
    assert not (tmp_path / CHECKPOINT).parent.exists()


def test_changed_settings_are_refused_by_name(shapes, out, unbroken):
    interrupt(shapes, out, PLAIN)
    with pytest.raises(ModelError, match=r"changed: epochs, lr, seed\."):
        regraft.train(shapes, out, resume=True, **PLAIN | {"epochs": 4, "lr": 0.1, "seed": 5})
    with pytest.raises(ModelError, match=r"unfinished run.*--resume"):
        regraft.train(shapes, out, **PLAIN)
    regraft.train(shapes, out, resume=True, **PLAIN)
    assert weights(out) == weights(unbroken)


@pytest.mark.parametrize(
    "change",
    [
        lambda image: image.unlink(),
        lambda image: image.rename(image.parent.with_name("wedge") / "moved.png"),
        lambda image: shutil.copy(image.with_name("0-001.png"), image),
    ],
    ids=["removed", "relabelled", "replaced"],
)
def test_changed_data_is_refused(photos, out, change):
    interrupt(photos, out, PLAIN)
    change(photos / "train/disc/0-000.png")
    with pytest.raises(ModelError, match=r"changed: data\."):
        regraft.train(photos, out, resume=True, **PLAIN)


def test_moved_data_is_the_same_data(shapes, photos, out, unbroken):
    interrupt(shapes, out, PLAIN)
    regraft.train(photos, out, resume=True, **PLAIN)
    assert weights(out) == weights(unbroken)


def test_resuming_nothing_trains_and_resuming_a_finished_run_changes_nothing(shapes, out, unbroken, capsys):
    regraft.train(shapes, out, resume=True, **PLAIN)
    before = contents(out.parent)
    regraft.train(shapes, out, resume=True, **PLAIN)
    assert "already finished" in capsys.readouterr().err
    assert contents(out.parent) == before
    assert weights(out) == weights(unbroken)


def test_resuming_does_not_take_another_model_for_its_own(shapes, earlier, shapes_model):
    regraft.load(shapes_model).save(earlier, overwrite=True)
    with pytest.raises(ModelError, match="a model is there"):
        regraft.train(shapes, earlier, resume=True, **PLAIN)
    assert weights(earlier) == weights(shapes_model)


def test_an_overwriting_run_that_stopped_before_it_began_can_be_resumed(shapes, earlier):
    model = regraft.train(shapes, earlier, overwrite=True, resume=True, **PLAIN | {"epochs": 1})
    assert len(model.history) == 1


@pytest.mark.parametrize("damage", [lambda whole: whole[:-100], lambda whole: whole[:-4] + b"\1\2\3\4"])
def test_a_damaged_checkpoint_is_refused(shapes, out, tmp_path, unbroken, damage):
    interrupt(shapes, out, PLAIN)
    (tmp_path / CHECKPOINT).write_bytes(damage((tmp_path / CHECKPOINT).read_bytes()))
    with pytest.raises(TrainingError, match=r"last\.safetensors: the checkpoint is damaged"):
        regraft.train(shapes, out, resume=True, **PLAIN)
    regraft.train(shapes, out, overwrite=True, **PLAIN)
    assert weights(out) == weights(unbroken)


@posix_only
def test_ctrl_c_then_a_kill_then_resume(shapes, earlier, tmp_path):
    settings, before = PLAIN | {"epochs": 20}, contents(earlier)

    # A test runner that was started in the background passes on a deaf ear to Ctrl-C.
    hearing = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    process = start(shapes, earlier, settings | {"overwrite": True}, **hearing)
    wait_for(process, "Epoch 1/")
    process.send_signal(signal.SIGINT)
    status, _, notes = finish(process)
    assert status == 130
    assert "with --resume" in notes
    assert "Traceback" not in notes

    process = start(shapes, earlier, settings | {"resume": True})
    wait_for(process, "Resuming after epoch")
    wait_for(process, "Epoch ")
    process.kill()
    assert finish(process)[0] == -signal.SIGKILL
    assert contents(earlier) == before

    (tmp_path / CHECKPOINT).with_name(".0123abcd.partial.safetensors").write_bytes(b"half a checkpoint")
    regraft.train(shapes, earlier, resume=True, **settings)
    regraft.train(shapes, tmp_path / "whole", **settings)
    assert weights(earlier) == weights(tmp_path / "whole")
    assert sorted(os.listdir(tmp_path / "model-run")) == sorted(os.listdir(tmp_path / "whole-run"))
