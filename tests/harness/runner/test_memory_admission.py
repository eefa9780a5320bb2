"""Without --jobs, concurrent trials fit in the machine's memory."""

import pytest

from proctor.runner import active_run


@pytest.mark.parametrize(
    ("memory_mb", "jobs", "expected_peak"), [(400, None, 2), (4000, None, 1), (400, 3, 3)]
)
def test_concurrency_fits_memory(run_scripts, bubblewrap, monkeypatch, memory_mb, jobs, expected_peak):
    running_names, counts = set(), []
    run_trial = active_run.run_trial

    async def get_memory_mb(_):
        return 1000

    async def run_counted_trial(trial):
        running_names.add(trial.name)
        counts.append(len(running_names))
        result = await run_trial(trial)
        running_names.remove(trial.name)
        return result

    monkeypatch.setattr("proctor.sandbox.bubblewrap.BubblewrapBackend.get_memory_mb", get_memory_mb)
    monkeypatch.setattr(active_run, "run_trial", run_counted_trial)
    scripts = dict.fromkeys("abc", "echo done")
    run_scripts(bubblewrap, scripts, options={"jobs": jobs}, environment={"memory_mb": memory_mb})
    assert (len(counts), max(counts)) == (3, expected_peak)
