"""COCO AP and the papers' VOC07 mAP, per class, on any dataset."""

from .detections import DETECTION, convert_to_detections
from .evaluator import DetectionEvaluator, build_evaluator
from .matches import Matches
from .scores import score_detections, summarize_scores, summarize_test_sets

__all__ = [
    "DETECTION",
    "DetectionEvaluator",
    "Matches",
    "build_evaluator",
    "convert_to_detections",
    "score_detections",
    "summarize_scores",
    "summarize_test_sets",
]
