"""Installing one of MIOpen's TunaNet models where Debian's build of MIOpen can read it.

That build ships without the models. It also uses a newer frugally-deep than AMD does, which reads
Keras 3's description of a network, whereas AMD's files have Keras 2's. The weights stay the same.
"""

import json
import shutil
from pathlib import Path
from typing import Any


def install_tunanet(models: Path, arch: str, system_folder: Path) -> None:
    """Copy an arch's model from `models` to a folder that `MIOPEN_SYSTEM_DB_PATH` will name."""
    document = json.loads((models / f"{arch}.tn.model").read_text())
    for layer in document["architecture"]["config"]["layers"]:
        if "batch_input_shape" in layer["config"]:
            layer["config"]["batch_shape"] = layer["config"]["batch_input_shape"]
        layer["inbound_nodes"] = [_keras_3_call(inputs) for inputs in layer["inbound_nodes"]]
    (system_folder / f"{arch}.tn.model").write_text(json.dumps(document))
    shutil.copy(models / f"{arch}_metadata.tn.model", system_folder)


def _keras_3_call(inputs: list[list[Any]]) -> dict[str, Any]:
    """Describe one call of a layer, given its inputs as Keras 2 lists them."""
    tensors = [
        {"class_name": "__keras_tensor__", "config": {"keras_history": [layer, node, output]}}
        for layer, node, output, _ in inputs
    ]
    return {"args": [tensors[0] if len(tensors) == 1 else tensors], "kwargs": {}}
