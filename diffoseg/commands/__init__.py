"""Which cases need a second read, and what that read might be."""

# The command line reads these, so nothing heavy is imported here.
ORDERS = ("pixels", "relative")
TRIAGE_TABLE = "triage.csv"
