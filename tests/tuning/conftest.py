import pytest

from squall.tuning.sweeps import driver
from squall.tuning.sweeps.local_ray import ray_session, set_environment


@pytest.fixture(scope="module")
def ray_instance():
    """A Ray instance with one CPU, on which trials run one at a time and in order."""
    with set_environment({"RAY_OVERRIDE_RESOURCES": '{"CPU": 1}'}), ray_session():
        yield


@pytest.fixture
def trials(ray_instance, monkeypatch, tmp_path):
    """Run sweeps on `ray_instance` without a report, and collect the Tune config of each trial."""
    # Tests without a sweep need not import Tune.
    from squall.tuning.sweeps.trial_queue import TrialQueue

    configs, start_trial = [], TrialQueue.start_trial

    def record_config(queue, trial_id):
        configs.append(start_trial(queue, trial_id))
        return configs[-1]

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(TrialQueue, "start_trial", record_config)
    monkeypatch.setattr(driver, "publish_report", lambda directory: None)
    return configs
