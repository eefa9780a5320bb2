"""The run directory's lock, and the progress that is derived from the directory."""

import os
import threading
from contextlib import closing

from proctor.results.progress import RunMonitor
from proctor.results.run_lock import try_read_lock
from proctor.results.store import RunStore, create_trial_directory, save_result


def test_snapshot_distinguishes_running_trials_from_those_before_resume(build_run):
    run = build_run({"kept": "P", "old-error": "E", "abandoned": "P", "new-error": "E", "running": "PP"})
    run.record.finished_at = None
    kept, old_error, abandoned, new_error, running, _ = run.results
    monitor = RunMonitor(run.folder)
    with closing(RunStore(run.folder)) as run_store:
        run_store.acquire_directory(resume=None)
        run_store.save_record(run.record)
        for result in kept, old_error, abandoned, new_error, running:
            create_trial_directory(run.folder / result.folder)
        for result in kept, old_error, new_error:
            save_result(run.folder / result.folder, result)
        for path in kept.folder / "result.json", old_error.folder / "result.json", abandoned.folder:
            os.utime(run.folder / path, (0, 0))
        snapshot = monitor.take_snapshot()
        assert snapshot.count_trials() == {"passed": 1, "error": 1, "running": 1, "pending": 3}
        assert [(trial.task_key, trial.attempt) for trial in snapshot.running_trials] == [("s/running", "1")]
    snapshot = monitor.take_snapshot()
    assert (snapshot.run.record.stopped, snapshot.running_trials) == ("interrupted", [])


def test_writer_waits_for_reader(tmp_path):
    with closing(RunStore(tmp_path)) as run_store:
        writer = threading.Thread(target=run_store.acquire_directory, kwargs={"resume": None})
        with try_read_lock(tmp_path) as is_acquired:
            writer.start()
            writer.join(0.1)
            assert is_acquired and writer.is_alive()
        writer.join()
        with try_read_lock(tmp_path) as is_acquired:
            assert not is_acquired
