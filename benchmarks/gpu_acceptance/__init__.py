"""The GPU acceptance run: `make gpu-acceptance`. docs/gpu.md says what it checks.

`__main__` runs the jobs that `plan` lists, each in a process of its own, and never imports torch. A job writes its
results as they come, through `results`, and `report` gathers them.
"""
