"""Runs Ultralytics, in an environment of its own: `peer.py START DATA_YAML SIDE EPOCHS FOLDER`.

It trains START with Ultralytics' defaults on the CPU, and leaves `model.pt` and `model.onnx` in FOLDER.
With 0 epochs, it only exports START.
"""

import os
import shutil
import sys
from pathlib import Path

import matplotlib

start, data, side, epochs, folder = sys.argv[1:]
folder = Path(folder).resolve()
settings = folder / "settings" / "Ultralytics"
settings.mkdir(parents=True, exist_ok=True)
# It would download a font, look for updates and send usage reports.
shutil.copy(Path(matplotlib.get_data_path()) / "fonts" / "ttf" / "DejaVuSans.ttf", settings / "Arial.ttf")
os.environ |= {"YOLO_CONFIG_DIR": str(settings.parent), "YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false"}

import torch  # noqa: E402
import ultralytics  # noqa: E402

ultralytics.settings.update(sync=False)
model = ultralytics.YOLO(start)
# It leaves a core free for its loaders, of which it starts none on a CPU.
model.add_callback("on_train_start", lambda _: torch.set_num_threads(len(os.sched_getaffinity(0))))
if int(epochs):
    model.train(data=data, imgsz=int(side), epochs=int(epochs), device="cpu", plots=False, project=folder)
    start = model.trainer.best
shutil.copy(start, folder / "model.pt")
ultralytics.YOLO(folder / "model.pt").export(format="onnx", imgsz=int(side))
