"""Turns a function of tensors into a tape: a fixed list of calls that C++ repeats, with no Python between them.

That takes milliseconds, since nothing is compiled for it. The kernels are those of one library, in `cpp/tape/`.

| stage | module | |
| --- | --- | --- |
| Record | `recorder` | The function runs once, and each operator is noted with its operands' places in memory. |
| Translate | `translation`, `rules/`, `builder` | A call becomes instructions, or else stays torch's. |
| Optimise | `passes` | Unused results are dropped, and long elementwise instructions share one loop. |
| Assemble | `memory`, `assembly` | Each buffer gets a place, and the instructions become an array of words. |
| Play | `player` | C++ gathers each batch and runs the instructions. It calls Python back for torch's. |
"""
