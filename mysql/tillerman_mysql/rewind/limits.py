"""How much one rewind takes on. The rows are held in memory, and put back in one transaction."""

MOST_ROW_CHANGES = 50_000
# Columns, summed over every before-image and after-image.
MOST_VALUES = 2_000_000
MOST_BYTES = 64 << 20
MOST_TABLES = 100
# For a whole step, and for one statement or one wait for the next binlog event.
STEP_SECONDS = 600
STATEMENT_SECONDS = 60
