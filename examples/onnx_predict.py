"""Run an exported model without regraft.

pip install onnxruntime pillow
python onnx_predict.py model.onnx photo.jpg ...
"""

import json
import os
import sys

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnxruntime
from PIL import Image, ImageOps


def read_image(path):
    """The picture as a person sees it: upright, and with any transparency on white."""
    with Image.open(path) as stored:
        picture = ImageOps.exif_transpose(stored).convert("RGBA")
    return np.asarray(Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture).convert("RGB"))


session = onnxruntime.InferenceSession(sys.argv[1])
metadata = session.get_modelmeta().custom_metadata_map
classes, thresholds = json.loads(metadata["classes"]), json.loads(metadata.get("thresholds", "null"))

for path in sys.argv[2:]:
    probabilities, unfamiliar = session.run(["probabilities", "unfamiliar"], {"image": read_image(path)})
    if thresholds:  # a multi-label model
        answer = {"labels": [classes[at] for at in np.flatnonzero(probabilities >= thresholds)]}
    else:
        answer = {"label": classes[probabilities.argmax()]}
    answer |= {"probability": float(probabilities.max()), "unfamiliar": bool(unfamiliar)}
    print(json.dumps({"path": path, **answer}))
