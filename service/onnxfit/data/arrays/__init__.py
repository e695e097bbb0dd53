"""Reads arrays from `.npy`, `.npz` and safetensors files, each as a column. None of them can run code."""
