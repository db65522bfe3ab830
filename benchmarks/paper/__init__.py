"""The T-ADEMA paper's experiment. docs/paper.md describes it, and gives the results."""
