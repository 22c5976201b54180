"""The values that pmjax adds to the key of JAX's trace cache.

Creating one changes the key of every jitted function. They are therefore created together, when the base classes are
imported. If `expected_regret` created one on first use inside a user's `jit`, that function would compile twice.
"""

import jax

draw_counter_context = jax.make_user_context(0)
cache_bypass_context = jax.make_user_context(0)
