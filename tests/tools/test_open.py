"""`cegrpo open`. Its whole runs use the preset's own sources, imitated with the playground's problems."""

import dataclasses
import io
import json
import signal
import threading
import time
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image, ImageOps

import cegrpo
import fake_hub
from cegrpo.config.loading import updated
from cegrpo.data.prepared import Prepared
from cegrpo.playground.problems import problems
from cegrpo.runtime import files
from cegrpo.runtime.errors import ConfigError, DataError, UserError
from cegrpo.runtime.workdir import Workdir
from cegrpo.stages.setup import Setup
from cegrpo.tools import open_data, open_plan, open_run
from cegrpo.training.chips import CHIPS
from commands import untimed
from fake_gcs import BUCKET
from scripted import write_lines

MODEL = "Qwen/Qwen3-VL-8B-Instruct"


def saved(image, format="PNG"):
    image.save(file := io.BytesIO(), format)
    return file.getvalue()


def rows_of(config, name):
    return list(Prepared.open(open_data.place(config, name)).rows())


@pytest.fixture
def local(tmp_path):
    """A config whose sources are files. A question names its diagram, and diagrams from 100 up are held out."""

    def source(name, diagrams, format="png"):
        for diagram in diagrams:
            noise = np.random.default_rng(diagram).integers(256, size=(16, 16), dtype=np.uint8)
            (tmp_path / f"{diagram}.{format}").write_bytes(saved(Image.fromarray(noise), format))
        rows = [{"image": f"{diagram}.{format}", "question": f"On {diagram}", "answer": "1"} for diagram in diagrams]
        return str(write_lines(tmp_path / f"{name}.jsonl", rows))

    settings = {
        "open.train": [source("small", [0, 1, 100, 101, 102]), source("large", [*range(12)] * 2, "bmp")],
        "open.validation": source("validation", [100, 102, 103]),
        "open.benchmarks": [source("benchmark", [101])],
        "data.test": source("test", [100]),
    }
    return updated(cegrpo.load_config("open"), settings)


@pytest.mark.parametrize("in_bucket", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_tests_validation_sft_and_rl_share_no_diagram(local, tmp_path, request, monkeypatch, in_bucket):
    if in_bucket:
        request.getfixturevalue("store")
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    config = open_data.configured(local, f"gs://{BUCKET}/run" if in_bucket else str(tmp_path / "run"))
    open_data.prepare_problems(config)

    validation, sft, rl = (
        [int(row.question.split()[1]) for row in rows_of(config, name)] for name in ("validation", "untraced", "rl")
    )
    assert validation == [102, 103]
    assert sorted(sft + rl) == sorted([0, 1, *range(12), *range(12)])
    assert sft and rl and not set(sft) & set(rl)

    (tmp_path / "large.jsonl").unlink()
    open_data.prepare_problems(config)  # It reads nothing again.
    with pytest.raises(ConfigError, match=r"open\.benchmarks=.* which is now \[\]"):
        open_data.prepare_problems(updated(config, {"open.benchmarks": ()}))
    with pytest.raises(DataError, match=r"wrote 0 traces.*raise open\.attempts"):
        open_data.prepare_traces(config, files.locate(tmp_path / "traces"), scorer=None)


def test_sources_take_turns_and_each_gives_rows_from_all_over(local):
    drawn = [problem.id for problem in open_data.draw(local.open.train, 16)]
    assert [id[0] for id in drawn] == list("12" * 5 + "2" * 6)
    assert max(int(id.split()[1]) for id in drawn) > 11
    assert drawn[:7] == [problem.id for problem in open_data.draw(local.open.train, 7)]


def test_what_would_be_ignored_or_misread_is_refused_before_anything_is_written(local, tmp_path):
    for key in ("data.sft", "data.validation"):
        with pytest.raises(ConfigError, match=f"makes {key} itself"):
            open_data.configured(updated(local, {key: "mine.jsonl"}), "run")
    config = open_data.configured(local, str(tmp_path / "run"))
    assert open_data.configured(config, str(tmp_path / "run")) == config

    write_lines(tmp_path / "large.jsonl", [{"question": "Q", "answer": "1"}, *[{"question": "Q", "key": "1"}] * 2])
    with pytest.raises(DataError, match=r"large\.jsonl \(sft\): 1 problems, and 2 unusable rows"):
        open_data.prepare_problems(config)
    assert not (tmp_path / "run").exists()


def test_a_run_on_a_tpu_is_priced_for_its_own_chips(monkeypatch):
    setup = Setup.here(updated(cegrpo.load_config("smoke"), {"open.validation": "playground:validation"}))
    assert "no prices for cpu" in open_plan.for_these_devices(setup)
    monkeypatch.setattr(open_plan, "chip_of", lambda kind: CHIPS["v6e"])
    plan = open_plan.for_these_devices(setup)
    assert "on 4 x cpu" in plan and " h  SFT: 70 steps" in plan and " h  harvest: 32 responses" in plan
    forking = Setup.here(updated(setup.config, {"rl.method": "tree"}))
    assert "its forks" in open_plan.for_these_devices(forking) and "its forks" not in plan


def test_a_model_does_not_train_on_the_traces_that_another_left(tmp_path, monkeypatch):
    workdir = Workdir(tmp_path)
    workdir.write_json("traces/report.json", {"settings": {"weights": "of another model"}})
    monkeypatch.setattr(open_data, "made", lambda config: set(open_data.RESTS_ON))
    with pytest.raises(UserError, match="Another model wrote the traces"):
        open_run.run(Setup.here(cegrpo.load_config("smoke")), workdir, grade=print)


def parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


def data_sets():
    """By the published layouts. Held-out images are negatives, as all playground diagrams of a figure look alike."""
    # The model only guesses. With `small`'s tolerance, many guesses match this reference, as it is not whole.
    train = [dataclasses.replace(row, answer="100.5") for row in problems("rl", 48)]
    test, *others = problems("test", 3)
    negative = ImageOps.invert(Image.open(io.BytesIO(test.image)))
    image, question, answer = {"bytes": saved(negative), "path": None}, test.question, test.answer

    def easyr1(rows):
        return parquet([{"images": [{"bytes": i}], "problem": f"<image>{q}", "answer": a} for i, q, a in rows])

    def turns(row):
        return [
            {"from": "human", "value": f"<image>\n{row.question}"},
            {"from": "gpt", "value": f"Answer:{row.answer}"},
        ]

    def lines(row):
        return json.dumps(row).encode() + b"\n"

    with zipfile.ZipFile(images := io.BytesIO(), "w") as archive:
        for row in train[16:]:
            archive.writestr(f"images/geoqa_plus/{row.id}.png", row.image)
    repeat = (image["bytes"], "Repeats a test.", "1")
    visonly = parquet([{"id": "1", "decoded_image": image, "question": question, "answer": answer}])
    verse = {"sample_index": "1", "problem_index": "1", "problem_version": "Text Lite", "image": image}
    vista = {"pid": "1", "decoded_image": image, "metadata": {"context": "geometry diagram"}}
    return {
        "datasets/hiyouga/geometry3k": {
            "data/train-00000-of-00001.parquet": easyr1(
                [*((r.image, r.question, r.answer) for r in train[:16]), repeat]
            ),
            "data/validation-00000-of-00001.parquet": easyr1(
                [*((saved(negative.rotate(90)), row.question, row.answer) for row in others), repeat]
            ),
            "data/test-00000-of-00001.parquet": easyr1([(image["bytes"], question, answer)]),
        },
        "datasets/Luckyjhg/Geo170K": {
            "qa_tuning.json": lines(
                [{"image": f"geoqa_plus/{r.id}.png", "conversations": turns(r)} for r in train[16:]]
            ),
            "alignment.json": b"[]",
            "images.zip": images.getvalue(),
        },
        "datasets/AI4Math/MathVerse": {"testmini.parquet": parquet([verse | {"question": question, "answer": answer}])},
        "datasets/AI4Math/MathVista": {
            "data/testmini-00000-of-00001.parquet": parquet([vista | {"question": question, "answer": answer}])
        },
        "datasets/ryokamoi/VisOnlyQA_Eval_Synthetic": {"data/syntheticgeometry__angle-00000-of-00001.parquet": visonly},
        "datasets/ryokamoi/VisOnlyQA_Eval_Real": {"data/geometry__angle-00000-of-00001.parquet": visonly},
    }


@pytest.fixture
def hub(cli, smoke, tmp_path):
    """The playground's base model writes no valid trace, so the smoke run's SFT model has the 8B's place."""
    cli("export", f"--workdir={smoke}", "--stage=sft", f"--out={tmp_path / 'model'}")
    model = {file.name: file.read_bytes() for file in (tmp_path / "model").iterdir()}
    with fake_hub.serve(data_sets() | {MODEL: model}, tmp_path / "home") as hub:
        yield hub


def small(folder, **changes):
    """The flag for `open` at the smoke run's sizes."""
    smoke = cegrpo.load_config("smoke").to_dict()
    config = updated(
        cegrpo.load_config("open"), {key: smoke[key] for key in ("prompt", "response", "train", "sampler")}
    )
    config = updated(config, {key: smoke[key] for key in ("sandbox", "sft", "harvest", "rl")})
    sizes = {"model.max_image_tokens": 16, "open.attempts": 2, "reward.answer_tolerance": 0.4, "harvest.problems": 8}
    sizes |= {"sft.steps": 4, "sft.learning_rate": 1e-4, "sft.save_every": 2, "rl.save_every": 1}
    (folder / "small.py").write_text(f"def get_config(): return {updated(config, sizes | changes).to_dict()!r}")
    return f"--config={folder / 'small.py'}"


def assert_trained(run, benchmarks):
    folder = Workdir(run)
    config = updated(cegrpo.load_config("open"), folder.read_json("config.json"))
    untraced, sft, rl, validation = (rows_of(config, name) for name in ("untraced", "sft", "rl", "validation"))
    assert (len(untraced) + len(rl), len(validation)) == (48, 2)
    assert {row.id[0] for row in rl} == {"1", "2"} and not {row.id for row in rl} & {row.id for row in untraced}
    traces = {row["id"]: row["trace"] for row in folder.read_json_lines("traces/problems.jsonl")}
    assert {row.id: row.trace for row in sft} == traces != {}
    assert all(cegrpo.grade(cegrpo.parse(row.trace).answer, row.answer, tolerance=0.4) for row in sft)

    steps = [(row["stage"], row["step"]) for row in folder.metrics() if "loss" in row]
    assert steps == [*(("sft", step) for step in range(1, 5)), ("rl", 1), ("rl", 2)]
    assert folder.summary()["harvest"]["prefixes"]
    for label in ("base", "sft-4", "rl-2"):
        assert set(folder.read_json(f"benchmarks/{label}/report.json")["benchmarks"]) == benchmarks
    assert "MathVerse" in folder.read_text("report.html")


def test_one_command_goes_from_an_empty_folder_to_a_report(cli, hub, tmp_path):
    config = small(tmp_path, **{"open.benchmarks": ["mathverse:hf://AI4Math/MathVerse"]})
    process = cli.start("open", config, f"--workdir={tmp_path / 'run'}", **hub.environment)
    cli.finish(process)

    assert_trained(tmp_path / "run", {"mathverse"})
    assert 0 < process.said.index(f"MB  model {MODEL}") < process.said.index("(test): 1 problems")
    assert f"{MODEL}/model.safetensors" in hub.fetched and not any("alignment" in file for file in hub.fetched)


def test_the_plan_of_the_preset_downloads_nothing(cli, tmp_path):
    with fake_hub.serve({MODEL: {"a": b"12", "b": b"345"}, "datasets/AI4Math/MathVerse": {}}, tmp_path) as hub:
        plan = cli("open", "--plan=v6e-16", f"--workdir={tmp_path / 'run'}", **hub.environment)
    assert not hub.fetched and not (tmp_path / "run").exists()
    assert [each["bytes"] for each in plan["downloads"]] == [5, None, None, 0, None, None, None]

    cost = plan["cost"]
    assert [part["count"] for part in cost["parts"]] == [9000 * 4, 422, 4000, 344, 3 * 5525]
    seconds = [3600 * part["hours"] / part["count"] for part in cost["parts"]]
    assert 0 < seconds[0] * 256 < seconds[3] and 0 < seconds[1] < seconds[3]  # An RL step samples 256, and trains.
    assert cost["chip_hours"] == pytest.approx(16 * sum(part["hours"] for part in cost["parts"]))
    assert cost["capacity_bytes"] / 2 < cost["bytes"] < cost["capacity_bytes"]


@pytest.mark.by_hand
def test_a_kill_in_each_part_changes_nothing(cli, hub, tmp_path):
    config, run, unbroken = small(tmp_path), tmp_path / "run", tmp_path / "unbroken"
    fetching, killed = threading.Event(), threading.Event()
    hub.on_fetch = lambda file: file.endswith("images.zip") and (fetching.set(), killed.wait(600))

    def has(pattern):
        return lambda: any(run.glob(pattern))

    # For each part, a sign that it has begun, and one that it has ended.
    parts = {
        "fetch": (fetching.is_set, has("data/validation")),
        "overlap": (has("data/.untraced.incomplete/*"), has("data/rl/*")),
        "traces": (has("traces/cache/model/[!.]*"), has("traces/problems.jsonl")),
        "preparing traces": (has("data/.sft.incomplete"), has("data/sft/*")),
        "SFT": (has("checkpoints/sft/latest/2*"), has("finished.json")),
        "harvest": (lambda: "sft" in Workdir(run).summary(), has("prefixes.json")),
        "RL": (has("checkpoints/rl/latest/1"), has("eval/rl.jsonl")),
        "benchmarks": (has("benchmarks/sft-4/*/*"), has("benchmarks/rl-2/report.json")),
        "report": (has("results.md"), has("report.html")),
    }
    for part, (begun, ended) in parts.items():
        process = cli.start("open", config, f"--workdir={run}", **hub.environment)
        while not begun():
            assert process.poll() is None, (part, cli.finish(process))
            time.sleep(0.005)
        process.kill()
        cli.finish(process, -signal.SIGKILL)
        killed.set()
        assert not ended(), part
    cli("open", f"--workdir={run}", **hub.environment)
    cli("open", config, f"--workdir={unbroken}", **hub.environment)

    assert_trained(run, {"mathverse", "visonlyqa_syn", "visonlyqa_real", "mathvista_gps", "geometry3k"})
    assert untimed(run) == untimed(unbroken)
    for name in ("traces/problems.jsonl", "prefixes.json", "eval/rl.jsonl", "results.md"):
        assert (run / name).read_bytes() == (unbroken / name).read_bytes()
    reports = [Workdir(path).read_json("benchmarks/rl-2/report.json")["benchmarks"] for path in (run, unbroken)]
    assert reports[0] == reports[1]
