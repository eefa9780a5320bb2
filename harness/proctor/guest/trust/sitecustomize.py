"""Makes Python trust the trial's CA even where a client, such as Stripe's, loads its own bundle.

`ssl` is patched when it is imported, because importing it early would slow start-up and break gevent.
"""

import os
import sys
from importlib.machinery import PathFinder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def _add_trusted_ca(context_class: "Any") -> None:
    load_original_locations = context_class.load_verify_locations
    ca_path = os.environ.get("PROCTOR_CA_FILE", "")

    def load_verify_locations(self: "Any", *args: "Any", **kwargs: "Any") -> None:
        load_original_locations(self, *args, **kwargs)
        if os.path.isfile(ca_path):
            load_original_locations(self, ca_path)

    context_class.load_verify_locations = load_verify_locations


class _SslFinder:
    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        spec: Any = PathFinder.find_spec(name) if name == "ssl" else None
        if spec:
            execute_module = spec.loader.exec_module

            def execute_and_patch_module(module: "Any") -> None:
                execute_module(module)
                _add_trusted_ca(module.SSLContext)

            spec.loader.exec_module = execute_and_patch_module
        return spec


def _import_shadowed_sitecustomize() -> None:
    """Run the image's or the task's own `sitecustomize`, which this one precedes on the path."""
    other_directories = [path for path in sys.path if path != os.path.dirname(__file__)]
    spec = PathFinder.find_spec("sitecustomize", other_directories)
    if spec and spec.loader:
        from importlib.util import module_from_spec

        spec.loader.exec_module(module_from_spec(spec))


if __name__ == "sitecustomize":
    if "ssl" in sys.modules:
        _add_trusted_ca(sys.modules["ssl"].SSLContext)
    else:
        sys.meta_path.insert(0, _SslFinder())
    _import_shadowed_sitecustomize()
