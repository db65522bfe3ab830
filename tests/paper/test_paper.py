"""The paper's experiment, for seconds, on scikit-learn's digits."""

import json
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import ROOT

pytest.importorskip("timm")
pytest.importorskip("sklearn")
pytest.importorskip("matplotlib")
sys.path.append(str(ROOT / "benchmarks"))

from paper import arms, data, gan, report, study, summary, training
from paper.__main__ import main
from paper.presets import EACH_EPOCH, EACH_STEP, EVALUATED, PRESETS, READINGS, Gan
from paper.store import Store
from PIL import Image

from tadema.schedules import Constant, Tanh

(SMOKE,) = PRESETS["smoke"]


@pytest.fixture(autouse=True)
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def claimed(out, **changes):
    store = Store(replace(SMOKE, **changes), out)
    store.claim()
    return store


def trained(store, run):
    one = training.Training(store, run)
    one.finish(quiet=True)
    return one


def test_the_command_learns_reports_and_repeats_nothing(tmp_path, monkeypatch):
    command = ["smoke", "--device", "cpu", "--out", str(tmp_path)]
    main(command)
    (results,) = json.loads((tmp_path / "results.json").read_text()).values()
    assert list(results["readings"]) == list(READINGS)
    assert all(list(own) == list(arms.ARMS) for own in results["readings"].values())
    for arm, own in results["readings"][EVALUATED].items():
        assert min(own["test"]["accuracy"]["seeds"]) > 30, arm  # chance is 10
    assert Image.open(tmp_path / "loss.png").width > 500
    text = (tmp_path / "report.md").read_text("utf-8")
    assert text.count("| SGD + T-ADEMA") == len(READINGS) + 1

    monkeypatch.setattr(study, "train", None)
    main(command)
    assert (tmp_path / "report.md").read_text("utf-8") == text
    with pytest.raises(SystemExit, match=r"holds runs with lr \S+, not 0.5"):
        main([*command, "--lr", "0.5"])


@pytest.mark.parametrize("reading", [EVALUATED, EACH_EPOCH])
def test_an_interrupted_run_resumes_to_the_same_record(tmp_path, monkeypatch, reading):
    run = arms.Run(0, reading=reading, schedules=(Tanh(0.9, tau=5),))
    straight = trained(claimed(tmp_path / "straight", augment=True), run).record
    store, measure, steps = (
        claimed(tmp_path / "broken", augment=True),
        training.Training._measure,
        [],
    )

    def measure_or_stop(self, step):
        steps.append(step)
        if len(steps) == self.epoch_steps + 3:
            raise KeyboardInterrupt
        measure(self, step)

    monkeypatch.setattr(training.Training, "_measure", measure_or_stop)
    with pytest.raises(KeyboardInterrupt):
        trained(store, run)
    trained(store, run)
    assert store.read(run.name) == straight
    assert steps.count(1) == 1


def test_evaluating_averages_leaves_the_sgd_run_alone(tmp_path):
    store = claimed(tmp_path, epochs=1)
    alone, shared = trained(store, arms.Run(0)), trained(store, arms.shared_run(SMOKE, 0))
    assert shared.record[arms.LIVE] == alone.record[arms.LIVE]
    assert shared.record[repr(Constant(0.9))]["loss"] != alone.record[arms.LIVE]["loss"]


def test_writing_back_at_each_step_is_sgd_at_a_lower_rate(tmp_path):
    run = arms.Run(0, reading=EACH_STEP, schedules=(Constant(0.75),))
    written = trained(claimed(tmp_path / "a", epochs=1, epoch_images=128), run)
    slower = claimed(tmp_path / "b", epochs=1, epoch_images=128, lr=SMOKE.lr / 4)
    expected = trained(slower, arms.Run(0)).model.state_dict()
    torch.testing.assert_close(written.model.state_dict(), expected, rtol=1e-3, atol=1e-5)


def test_every_arm_tries_the_same_decays_and_only_validation_chooses(tmp_path):
    store = claimed(tmp_path, tuned=True, seeds=1)
    for reading in READINGS:
        tried = [arms.candidates(store.experiment, reading, arm) for arm in arms.SCHEDULES]
        assert len({tuple(schedule.decay for schedule in own) for own in tried}) == 1
    run = arms.shared_run(store.experiment, 0)
    record = {
        repr(s): {
            "validation": {"last": {"accuracy": 50 + (s.decay == 0.99), "loss": 1}},
            "test": {"accuracy": 50 + (s.decay == 0.9)},
        }
        for s in run.schedules
    }
    store.write(run.name, record)
    assert [study.chosen(store, EVALUATED, arm).decay for arm in arms.SCHEDULES] == [0.99] * 3


def test_metrics_and_intervals_against_sums_done_by_hand():
    scores = training.classification_metrics(torch.tensor([0, 0, 0, 1]), torch.tensor([0, 0, 1, 1]))
    assert scores == pytest.approx(
        {"accuracy": 75, "precision": 75, "recall": 250 / 3, "f1": 40 + 100 / 3}
    )
    expected = {"mean": 2, "margin": 4.303 / 3**0.5}
    assert summary.lead([11, 22, 33], [10, 20, 30]) == pytest.approx(expected, rel=1e-3)


def write_npz(path, **changes):
    images = np.random.default_rng(0).integers(256, size=(60, 8, 8), dtype=np.uint8)
    labels = np.arange(60) % 2
    arrays = {"train_images": images[:40], "train_labels": labels[:40], "classes": ["a", "$b^$"]}
    arrays |= {"test_images": images[40:], "test_labels": labels[40:], **changes}
    np.savez(path, **{key: value for key, value in arrays.items() if value is not None})
    return str(path)


def test_the_gan_sees_only_the_training_split_and_fills_it(tmp_path, monkeypatch):
    seen, imitate = [], gan._imitate
    monkeypatch.setattr(gan, "_imitate", lambda real, *a: seen.append(real) or imitate(real, *a))
    changes = {"epochs": 1, "seeds": 1, "readings": (EVALUATED,), "epoch_images": 64, "tuned": True}
    store = claimed(tmp_path, source=write_npz(tmp_path / "x.npz"), gan=Gan(25, 2, 8, 4), **changes)
    study.complete([store], jobs=1)
    train = store.data().train
    for label, real in enumerate(seen):
        assert torch.equal(((real + 1) * 127.5).round().byte(), train.images[train.labels == label])
    assert (len(seen), len(train)) == (2, 32)
    assert training.Training(store, arms.Run(0)).images.labels.bincount().tolist() == [25, 25]
    assert "warmup=0" in report.write([store], tmp_path)
    assert len(list(tmp_path.glob("*-gan-*.png"))) == 2


@pytest.mark.parametrize(("parts", "sizes"), [([""], [26, 6, 8]), (["train", "test"], [32, 8, 40])])
def test_class_folders_give_splits_that_share_no_image(tmp_path, parts, sizes):
    shades = iter(range(256))
    for folder in (tmp_path / part / name for part in parts for name in ("cat", "dog")):
        folder.mkdir(parents=True)
        for i in range(20):
            Image.new(
                "RGB" if i % 2 else "L", (9 + i, 12), (next(shades),) * (3 if i % 2 else 1)
            ).save(folder / f"{i}.png")
    loaded = data.load("covid_xray", str(tmp_path), 8, tmp_path)
    splits = loaded.train, loaded.validation, loaded.test
    assert (loaded.classes, list(map(len, splits))) == (["cat", "dog"], sizes)
    assert len(torch.cat([split.images for split in splits]).unique()) == sum(sizes)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"test_labels": None}, "lacks test_labels"),
        ({"train_images": np.zeros((40, 8, 8))}, "must be uint8"),
        ({"train_labels": np.arange(39) % 2}, r"40 images, and labels of int64 \(39,\)"),
        ({"train_labels": ["a", "b"] * 20}, "the number of its class"),
        ({"train_labels": np.arange(40) // 38}, "has 2 images"),
        ({"test_labels": np.arange(20)}, "labels must be from 0 to 1"),
        ({"classes": np.array([{}, {}])}, "allow_pickle"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, changes, cause):
    path = write_npz(tmp_path / "bad.npz", **changes)
    with pytest.raises(SystemExit, match=f"bad.npz: .*{cause}"):
        main(["smoke", "--data", path, "--out", str(tmp_path / "out")])
    assert not (tmp_path / "out").exists()


def test_deep_images_keep_their_contrast_and_stray_files_are_passed_over(tmp_path):
    for name in ("a", "b", ".ipynb_checkpoints"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "._0.png").write_text("not an image")
        for i in range(5):
            ramp = (300 + 60 * np.arange(64, dtype=np.uint16)).reshape(8, 8)
            Image.fromarray(ramp).save(tmp_path / name / f"{i}.png")
    loaded = data.load("covid_xray", str(tmp_path), 8, tmp_path)
    assert loaded.classes == ["a", "b"]
    assert loaded.test.images[0].flatten().tolist() == np.linspace(0, 255, 64).round().tolist()

    (tmp_path / "a/masks").mkdir()
    with pytest.raises(data.StudyError, match="a holds folders"):
        data.load("covid_xray", str(tmp_path), 16, tmp_path)


def test_a_folder_of_runs_follows_the_data_and_not_its_path(tmp_path):
    claimed(tmp_path, source=write_npz(tmp_path / "first.npz"))
    claimed(tmp_path, source=write_npz(tmp_path / "moved.npz"))
    with pytest.raises(data.StudyError, match="holds runs with data"):
        claimed(tmp_path, source=write_npz(tmp_path / "other.npz", test_labels=np.zeros(20)))
