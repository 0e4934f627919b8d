"""Train the model of `moose demo`, and write it and the held-out rows into the package."""

import csv

import numpy as np
from skl2onnx import convert_sklearn
from skl2onnx.common.data_types import FloatTensorType
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from moose_py.demo import MODEL, ROWS


def main() -> None:
    table = load_breast_cancer()
    diagnoses = table.target_names[table.target]
    train, test, known, held_out = train_test_split(table.data, diagnoses, stratify=diagnoses, random_state=0)
    network = MLPClassifier((16,), alpha=0.1, max_iter=2000, random_state=0)
    pipeline = make_pipeline(StandardScaler(), network).fit(train.astype(np.float32), known)
    inputs = [("rows", FloatTensorType([None, train.shape[1]]))]
    model = convert_sklearn(pipeline, "breast_cancer", inputs, target_opset=17, options={"zipmap": False})
    MODEL.write_bytes(model.SerializeToString())
    with ROWS.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([table.feature_names, *test.tolist()])
    print(f"Accuracy on the {len(test)} held-out rows: {pipeline.score(test, held_out):.3f}")


if __name__ == "__main__":
    main()
