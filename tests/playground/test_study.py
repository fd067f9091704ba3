import json
import shutil

import pytest

pytestmark = pytest.mark.slow


def test_the_study_of_selectors_runs_on_a_runs_weights_and_is_saved(smoke, cli, tmp_path):
    run = shutil.copytree(smoke, tmp_path / "run")
    study = cli("study", "selectors", f"--workdir={run}", "--stage=sft", "--problems=6")
    assert json.loads((run / "studies/selectors-sft.json").read_text()) == study
    assert "| structure " in (run / "studies/selectors-sft.md").read_text()
    assert (study["format"], study["problems"]) == (1, 6)

    traces = study["details"]
    assert len(traces) == study["traces"] == sum(study["faults"].values()) >= 2
    assert sum(len(trace["forks"]) for trace in traces) == study["forks"] > len(traces)
    for trace in traces:
        assert {*map(int, trace["forks"])} == {event for own in trace["candidates"].values() for event in own}
        assert all(fork["tokens"] >= study["branches"] for fork in trace["forks"].values())
    with_a_think = [trace for trace in traces if "think" in trace["events"]]
    assert {trace["events"][trace["candidates"]["structure"][0]] for trace in with_a_think} == {"think"}
    wrong = [trace for trace in traces if not trace["correct"]]
    assert wrong and all(trace["fault"] is not None for trace in wrong)
