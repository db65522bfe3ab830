"""The one update: clocks, averages, and the engine that launches them."""
