"""The demo's model, and rows that it was not trained on. scripts/train_demo_model.py makes both.

The rows are from Breast Cancer Wisconsin (Diagnostic), by William Wolberg, Olvi Mangasarian and Nick Street
(UCI Machine Learning Repository, CC BY 4.0), as scikit-learn ships it.
"""

from pathlib import Path

MODEL = Path(__file__).with_name("breast_cancer.onnx")
ROWS = Path(__file__).with_name("rows.csv")
