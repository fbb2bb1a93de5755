"""The account: what tuning has cost and saved in this run, and whether the job can afford more.

It is the only source of the bound, the slowdown and the saving. It knows no policy, no model of the
hardware and no earlier run. docs/tuning.md describes the method.
"""
