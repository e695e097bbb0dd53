"""Retrains a YOLO11n file beside Ultralytics training the weights that it was exported from."""
