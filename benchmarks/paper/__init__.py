"""The T-ADEMA paper's experiment. README.md in this folder describes it, and gives the results."""
