"""Trains a tree ensemble on made-up rows and exports it: export_trees.py NAME FILE."""

import sys
from pathlib import Path

import numpy as np
from skl2onnx import to_onnx
from sklearn.datasets import make_classification
from sklearn.ensemble import GradientBoostingRegressor, RandomForestClassifier

name, file = sys.argv[1:]
rows, classes = make_classification(5000, 30, n_informative=20, n_classes=3, random_state=0)
if name == "forest":
    model = RandomForestClassifier(100, max_depth=12, random_state=0)
else:
    model = GradientBoostingRegressor(n_estimators=300, max_depth=6, max_features="sqrt", random_state=0)
options = {"zipmap": False} if name == "forest" else None
exported = to_onnx(model.fit(rows, classes), rows[:1].astype(np.float32), options=options, target_opset=21)
Path(file).write_bytes(exported.SerializeToString())
