"""When a loop's chunks go to the threads, by the time that it has been seen to take on one."""

# The least work worth sharing, and the work in a run that repays a wake-up.
SHARED_NANOSECONDS, WAKING_NANOSECONDS = 5_000, 25_000

# Sharing hides how short a loop is. So one that costs its threads less than this runs alone now and then.
SHORT_NANOSECONDS, RETIMING_CALLS = 100_000, 64
