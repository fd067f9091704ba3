import json
import shutil


def test_the_study_of_selectors_runs_on_a_runs_weights_and_is_saved(smoke, cli, tmp_path):
    run = shutil.copytree(smoke, tmp_path / "run")
    study = cli("study", "selectors", f"--workdir={run}", "--stage=sft", "--problems=6")
    assert json.loads((run / "studies/selectors-sft.json").read_text()) == study
    assert "| structure " in (run / "studies/selectors-sft.md").read_text()
    assert (study["format"], study["problems"], sum(study["faults"].values())) == (1, 6, study["traces"])
    for trace in study["details"]:
        assert trace["events"][trace["candidates"]["structure"][0]] == "think" or "think" not in trace["events"]
        assert all(fork["tokens"] >= study["branches"] for fork in trace["forks"].values())
        assert trace["correct"] or trace["fault"] is not None
