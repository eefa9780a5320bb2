"""Access to the projects that earlier releases stored, in `tests/compatibility/releases`."""

import shutil
from pathlib import Path

RELEASES_DIRECTORY = Path(__file__).parents[1] / "compatibility/releases"


def copy_release(version, target_directory):
    shutil.copytree(RELEASES_DIRECTORY / version, target_directory, dirs_exist_ok=True)


def get_rewards(run):
    return {result.task: result.reward for result in run.results}


def find_lost_values(stored, loaded):
    """Return a (stored, loaded) pair for each stored value that is missing from `loaded` or differs there."""
    if isinstance(stored, dict) and isinstance(loaded, dict):
        pairs = [(value, loaded.get(key, ...)) for key, value in stored.items()]
    elif isinstance(stored, list) and isinstance(loaded, list) and len(stored) == len(loaded):
        pairs = list(zip(stored, loaded, strict=True))
    else:
        return [] if stored == loaded else [(stored, loaded)]
    return [difference for pair in pairs for difference in find_lost_values(*pair)]
