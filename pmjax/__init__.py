"""Best-of-both-worlds learners and a fast simulator for partial monitoring, in JAX.

`__init__.pyi` lists the public names. Each is imported on first use, so `import pmjax` and `pmjax --help` are instant.
"""

import lazy_loader

from pmjax.util.forks import watch_forks

__version__ = "0.3.0"

watch_forks()

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
