"""YuNet on ONNX Runtime: the baseline detector. It does not import mien."""

import cv2
import numpy as np
import onnxruntime

_STRIDES = (8, 16, 32)
_THRESHOLD, _NMS_IOU = 0.8, 0.3


class YuNet:
    """A single-threaded detector from the file `yunet_n_dynamic.onnx`."""

    def __init__(self, path: str) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(path, options)
        self._names = [f"{kind}_{stride}" for stride in _STRIDES for kind in ("cls", "obj", "bbox")]

    def detect(self, bgr: np.ndarray, scale: float = 1.0) -> np.ndarray:
        """Scan an image at `scale`, and return rows of x1, y1, x2, y2 and a confidence."""
        if scale != 1:
            bgr = cv2.resize(bgr, None, fx=scale, fy=scale)
        height, width = bgr.shape[:2]
        padded = np.zeros((1, 3, height + -height % 32, width + -width % 32), np.float32)
        padded[0, :, :height, :width] = bgr.transpose(2, 0, 1)
        outputs, levels = iter(self._session.run(self._names, {"input": padded})), []
        for stride, classes, objects, offsets in zip(_STRIDES, *[outputs] * 3, strict=True):
            scores = np.sqrt(classes * objects).ravel()
            cells = np.flatnonzero(scores >= _THRESHOLD)
            rows, columns = np.divmod(cells, padded.shape[3] // stride)
            centers = (np.column_stack([columns, rows]) + offsets[0, cells, :2]) * stride / scale
            sizes = np.exp(offsets[0, cells, 2:]) * stride / scale
            levels.append(np.column_stack([centers - sizes / 2, sizes, scores[cells]]))
        boxes = np.concatenate(levels)
        kept = cv2.dnn.NMSBoxes(boxes[:, :4].tolist(), boxes[:, 4].tolist(), 0, _NMS_IOU)
        boxes[:, 2:4] += boxes[:, :2]
        return boxes[list(kept)]
