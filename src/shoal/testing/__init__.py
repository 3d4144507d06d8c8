"""Testing distributed code with pytest. The names are those of `public.py`.

pytest loads this package's plugin into every run, so they are imported only when one is first used.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shoal.testing.public import *  # noqa: F403
else:
    import importlib

    def __getattr__(name):
        if not name.startswith("_") or name == "__all__":
            public = importlib.import_module("shoal.testing.public")
            if name == "__all__" or name in public.__all__:
                return getattr(public, name)
        raise AttributeError(f"module 'shoal.testing' has no attribute {name!r}")
