"""What a job adds for a quantised model: fitted `ranges`, `validation` as a file, and a look at LoRA's `merging`."""
