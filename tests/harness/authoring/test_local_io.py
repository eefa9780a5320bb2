import pytest

from proctor import Options, UsageError
from proctor.authoring.local_io import load_single_task


@pytest.mark.parametrize("name", [None, "missing"])
def test_missing_or_unknown_task_name_lists_choices(orders_suite, name):
    with pytest.raises(UsageError, match="name one of: status, cancel"):
        load_single_task(orders_suite, name, Options())
