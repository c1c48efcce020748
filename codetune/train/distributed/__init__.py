"""Devices, ranks and DeepSpeed."""
