"""TADEMA_TEST_EFFORT=30 makes the random tests a campaign that many times as long."""

import os

EFFORT = int(os.environ.get("TADEMA_TEST_EFFORT", "1"))
