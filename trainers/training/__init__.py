"""Running a method: its config, the optimiser, source training and the stages."""
