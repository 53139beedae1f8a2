"""The tables of 64-bit integers that the runtime fills in and native code reads."""

# A call's frame: these cells, then the program's sizes, and the addresses of its slots, inputs and outputs.
ZERO, FAULT, SCRATCH, SCRATCH_BYTES, FIRST_SIZE = range(5)
FAULT_MESSAGE = (
    "with these inputs the model reads past the end of a table or divides an integer by zero; "
    "or it reads a padded position that its attention masks, so pad on the right"
)

OPERAND_FIELDS = ("cell", "offset", "row_bytes")
STEP_FIELDS = ("kernel", "operands", "rows_cell", "rows_factor", "work_cell", "shares")
STAGE_FIELDS = ("steps", "count", "block")

# What a team of threads shares. Each counter has a cache line of its own.
WAITING, DONE, JOB, SLEEPERS, STOP, SEMAPHORE, TEAM_CELLS = 0, 16, 32, 48, 49, 56, 72
