"""`tpu.py run`: whole stories against the fake gcloud, and each decision against a scripted slice."""

import importlib
from unittest import mock

import pytest

pytestmark = pytest.mark.slow

COMMAND = ("--", "cegrpo", "run", "--workdir=gs://b/run")
RUN = ("run", "pod", "--topology=v6e-64")


def test_a_preempted_run_gets_a_new_slice_with_the_same_code_data_and_secret(cloud, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "sft.jsonl").write_text("rows")
    # The checkout is edited during the first attempt. The second succeeds only with what the first had.
    cloud.plan(
        f'[ $worker = 0 ] && exit; echo edit >"{cloud.checkout}/requirements.txt"; '
        'printf "SUSPENDING\\nSUSPENDING\\nSUSPENDED" >"$CLOUD/states"; exit 143',
        '[ -s data/sft.jsonl ] && [ ! -s requirements.txt ] && [ "$SECRET" = x ]',
    )
    flags = ("--spot", "--retries=0", "--delete", f"--data={tmp_path / 'data'}", "--env=SECRET=x")
    assert cloud.tpu(*RUN, *flags, *COMMAND) == 0
    assert cloud.starts() == [2, 2]
    assert len(cloud.calls("--spot")) == 2
    assert cloud.request() is None


@pytest.mark.slow
def test_a_lost_peer_is_retried_and_an_error_is_not(cloud, capfd):
    cloud.plan("[ $worker = 0 ] && exit 75; train", "[ $worker = 0 ] && exit 134; echo bad config; exit 2", "exit 0")
    assert cloud.tpu(*RUN, *COMMAND) == 2
    assert cloud.starts() == [2, 2]
    out, err = capfd.readouterr()
    assert "[1] bad config" in out
    assert "billed until" in err
    assert len(cloud.calls("create")) == 1


@pytest.mark.slow
def test_run_joins_its_running_command_and_ends_when_the_user_stops_it(installed, monkeypatch, capsys):
    cloud = installed
    cloud.plan("train")
    cloud.tpu("start", "pod", *COMMAND)
    cloud.wait_for_training()
    assert cloud.tpu(*RUN, "--delete", *COMMAND, "--config=other") == 1
    assert "another command is running" in capsys.readouterr().err
    monkeypatch.setattr("watch.time", mock.Mock(sleep=lambda _: cloud.tpu("stop", "pod")))
    assert cloud.tpu(*RUN, "--delete", *COMMAND) == 143
    assert cloud.starts() == [1, 1]
    assert cloud.request()


def test_a_refused_request_is_not_repeated(cloud, monkeypatch, capsys):
    monkeypatch.setenv("QUEUE", "FAILED")
    assert cloud.tpu(*RUN, *COMMAND) == 1
    assert len(cloud.calls("create")) == 1
    assert "FAILED: no capacity" in capsys.readouterr().err


class Scripted:
    """A slice on which each start leads to the next event: the workers' statuses, or a state of the resource."""

    name = "pod"

    def __init__(self, events, offline=0):
        self.slices, self.error = importlib.import_module("slices"), importlib.import_module("job").ToolError
        self.events, self.offline, self.requests = list(events), offline, 0
        self.install = self.stop = self.logs = mock.Mock()

    def request(self, _):
        self.requests += 1
        self.states, self.workers = [self.slices.Resource("ACTIVE")], [self.slices.Report()] * 2

    def resource(self):
        if self.offline:
            self.offline -= 1
            raise self.error("offline")
        return self.states.pop(0) if self.states[1:] else self.states[0]

    wait = resource

    def reports(self):
        return self.workers

    def start(self, task):
        statuses, *states = self.events.pop(0)
        self.workers = [self.slices.Report("w", "id", task.arguments, False, status) for status in statuses]
        self.states += [self.slices.Resource(state.split()[0], by_user="by user" in state) for state in states]
        return "id"


def watched(tpu, retries=2):
    task = importlib.import_module("job").Job(("run",), {})
    return importlib.import_module("watch").Watch(tpu, None, None, task, retries).run()


@pytest.mark.parametrize(
    ("events", "status", "requests"),
    [
        pytest.param([[(0, 0)]], 0, 1, id="done"),
        pytest.param([[(75, 1)]], 1, 1, id="an error outweighs its peers' complaints"),
        pytest.param([[(127, 127)]], 127, 1, id="no such program"),
        pytest.param([[(0, 134)], [(143, 143)], [(0, 0)]], 0, 1, id="signals are retried"),
        pytest.param([[(None, 1)], [(0, 0)]], 0, 1, id="a rebooted worker excuses its peer"),
        pytest.param([[(137, 75)]] * 3, 75, 1, id="retries run out"),
        pytest.param([[(1, 143), "SUSPENDED"]] * 4 + [[(0, 0)]], 0, 5, id="preemptions are not failures"),
        pytest.param([[(75, 75)], [(143, 143), "SUSPENDED"]] * 2 + [[(75, 75)]], 75, 3, id="and forgive none"),
        pytest.param([[(143, 143), "FAILED"], [(0, 0)]], 0, 2, id="a failed slice is asked for again"),
        pytest.param([[(143, 143), "SUSPENDING by user"]], 143, 1, id="a slice being deleted stays so"),
        pytest.param([[(143, 143), "ABSENT"]], 143, 1, id="a deleted slice stays so"),
    ],
)
def test_what_follows_an_ending(cloud, events, status, requests):
    tpu = Scripted(events)
    assert (watched(tpu), tpu.requests, tpu.events) == (status, requests, [])


def test_a_retry_waits_for_the_chips_to_be_let_go(cloud, monkeypatch):
    tpu, story = Scripted([[(75, 75)], [(0, 0)]]), mock.Mock()
    tpu.stop, tpu.install = story.stop, story.install
    monkeypatch.setattr("watch.time", story)
    monkeypatch.setattr("slices.POLL_SECONDS", 30)
    assert watched(tpu) == 0
    assert [call[0] for call in story.mock_calls] == ["install", "sleep", "stop", "sleep", "sleep", "install", "sleep"]
    story.sleep.assert_called_with(30)


def test_being_offline_is_borne_for_a_while(cloud, monkeypatch):
    monkeypatch.setattr("slices.POLL_SECONDS", 0)
    assert watched(Scripted([[(0, 0)]], offline=20)) == 0
    with pytest.raises(OSError, match="offline"):
        watched(Scripted([[(0, 0)]], offline=1000))


def test_a_broken_install_is_tried_three_times(cloud):
    tpu = Scripted([])
    tpu.install = mock.Mock(side_effect=tpu.error("no such package"))
    with pytest.raises(OSError, match="no such package"):
        watched(tpu)
    assert tpu.install.call_count == 3
