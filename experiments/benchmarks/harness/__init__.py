"""The time and the peak memory of a verdict, over the least that its runs could cost."""
