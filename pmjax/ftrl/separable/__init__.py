"""Regularisers that are derived from a potential.

| Module | Computes |
|---|---|
| `regularizer` | the public classes |
| `potential` | the potential and its derivatives, without overflow |
| `increments` | differences and Bregman divergences, without cancellation |
| `weights` | FTRL's distribution q and its entropy |
| `stability` | the stability term and its conjugate |
"""
