"""Testing distributed code with pytest. The names are those of `public.py`, and the combinations of `named.py`.

pytest loads this package's plugin into every run, so they are imported only when one is first used.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shoal.testing.public import *  # noqa: F403


def __getattr__(name: str) -> Any:
    if name.startswith("_") and name != "__all__":
        raise AttributeError(f"module 'shoal.testing' has no attribute {name!r}")
    public, named = (importlib.import_module(f"{__name__}.{module}") for module in ("public", "named"))
    offered = {key: getattr(public, key) for key in public.__all__} | named.NAMED | named.LISTS
    globals().update(offered, __all__=sorted(offered))
    if name not in globals():
        from shoal.testing.names import advice

        raise AttributeError(f"module 'shoal.testing' has no attribute {name!r}. {advice(name, offered)}")
    return globals()[name]
