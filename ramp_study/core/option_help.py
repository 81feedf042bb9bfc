"""Help for the options that the command and pytest share."""

PLAN = "How much to measure: quick (the default), standard, or a TOML file."
CONDITION = (
    "default, no-boost, persistence-on, persistence-off, app-clocks[=MHZ] or locked-clocks[=MHZ]; "
    "join with +, repeat for several. Without it: default and no-boost."
)
GAP = (
    "An idle gap of the gap × duration grid, such as 200ms, or past-hold for one just beyond the clock's hold time; "
    "repeat for several. Without it: the plan's."
)
DURATION = "A load duration of the grid, such as 100ms; repeat for several. Without it: the plan's."
WORKLOAD = (
    "A workload of the grid: spin, fma, copy, gemm, MODULE:FUNCTION or FILE.py:FUNCTION; repeat for several. "
    "Without it: the plan's."
)
DEVICE = "The GPU, by CUDA index (the default is 0), UUID, MIG id or bus id."
SIMULATE = "Measure a simulated GPU: h100, geforce, a TOML profile, or a stored run's fitted model."
SEED = "Decides the order and the phases of the trials."
OUT = "The run's directory; it must be new or empty. Without it: a new one under results/."
LABEL = "Your own name for this run."
RESUME = "Finish the partial run in the output directory."
ALLOW_CHANGES = (
    "Let conditions change persistence mode and clock pins, which are restored afterwards. "
    "Without a condition, runs the whole matrix. With several GPUs visible, the device must be given."
)
