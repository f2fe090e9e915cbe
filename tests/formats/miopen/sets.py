"""Writes small files in MIOpen's formats with seeded weights, and gives their answers in numpy."""

import base64
import json

import numpy as np

FWD = "ConvHipImplicitGemmGroupFwdXdlops"
WRW = "ConvHipImplicitGemmGroupWrwXdlops"
SOLVERS = ["GemmFwdRest", "GemmBwdRest", "ConvWinograd3x3MultipassWrW<3-2>", "Winograd", "fft"]
FEATURES = [
    *("Inp_0", "Inp_2", "Inp_3", "Out_0", "Out_2", "Out_3"),
    *("Fil_1", "Fil_2", "Pad_1", "Pad_2", "Str_1", "Str_2"),
    *("Dil_1", "Dil_2", "BatchSize", "Precision", "Direction", "GroupSize"),
]
INPUT_PARAMS = [
    *("spatial_dim", "in_channels", "in_d", "in_h", "in_w", "out_channels"),
    *("out_h", "out_w", "fil_h", "fil_w", "pad_h", "pad_w"),
    *("conv_stride_h", "conv_stride_w", "dilation_h", "dilation_w", "batchsize", "bias"),
    *("in_layout", "fil_layout", "out_layout", "precision", "direction", "group_count"),
]
OUTPUT_PARAMS = "0_name 1_BlockSize 2_MPerBlock 3_Spec 4_Groups 5_Version 6_SplitK 7_Load 8_Math"


def encode(array):
    """Encode an array as frugally-deep does: float32, in chunks of base64."""
    text = base64.b64encode(np.asarray(array, "<f4").tobytes()).decode()
    return [text[start : start + 1024] for start in range(0, len(text), 1024)]


def network(layers, arrays, width, *, keras=3):
    """Return a frugally-deep document whose input layer is called "x".

    Each of `layers` is (name, class, config, sources). A source is a layer's name, or the name and
    the number of one of that layer's calls. `arrays` holds each layer's weights by name.
    """

    def call(sources):
        references = [
            [source, 0, 0] if isinstance(source, str) else [*source, 0] for source in sources
        ]
        if keras == 2:
            return [[*reference, {}] for reference in references]
        tensors = [{"config": {"keras_history": reference}} for reference in references]
        return {"args": [tensors if len(tensors) > 1 else tensors[0]], "kwargs": {}}

    shape = {"batch_input_shape" if keras == 2 else "batch_shape": [None, width]}
    listed = {"x": {"name": "x", "class_name": "InputLayer", "config": shape, "inbound_nodes": []}}
    for name, kind, config, sources in layers:
        blank = {"name": name, "class_name": kind, "config": config, "inbound_nodes": []}
        listed.setdefault(name, blank)["inbound_nodes"].append(call(sources))
    last = layers[-1][0]
    ends = {
        "input_layers": ["x", 0, 0],
        "output_layers": [last, len(listed[last]["inbound_nodes"]) - 1, 0],
    }
    ends = {key: [end] if keras == 2 else end for key, end in ends.items()}
    return {
        "architecture": {"config": {"layers": list(listed.values()), **ends}},
        "input_shapes": [[width]],
        "trainable_params": {
            name: {key: encode(value) for key, value in weights.items()}
            for name, weights in arrays.items()
        },
    }


def tower(width, outputs, seed, keras=3):
    """Return a residual network's document, with a test vector, and a function that runs it."""
    random = np.random.default_rng(seed)
    shapes = {"first": (width, 6), "skip": (width, 6), "last": (6, outputs)}
    arrays = {
        name: {"weights": random.normal(0, 0.3, shape), "bias": random.normal(0, 1, shape[1])}
        for name, shape in shapes.items()
    }
    layers = [
        ("norm", "LayerNormalization", {"axis": [1], "scale": False, "center": False}, ["x"]),
        ("first", "Dense", {"units": 6}, ["norm"]),
        ("relu", "ReLU", {"max_value": None}, ["first"]),
        ("skip", "Dense", {"units": 6}, ["norm"]),
        ("add", "Add", {}, ["relu", "skip"]),
        ("last", "Dense", {"units": outputs}, ["add"]),
    ]

    def dense(name, x):
        return x @ arrays[name]["weights"] + arrays[name]["bias"]

    def forward(row):
        x = (np.array(row) - np.mean(row)) / np.sqrt(np.var(row) + 1e-3)
        return dense("last", np.maximum(dense("first", x), 0) + dense("skip", x))

    probe = random.normal(0, 1, width)
    test = {"inputs": [{"values": encode(probe)}], "outputs": [{"values": encode(forward(probe))}]}
    return network(layers, arrays, width, keras=keras) | {"tests": [test]}, forward


def save(path, document):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document))


def write_tunanet(folder, arch="gfx942", *, seed=0, **changes):
    """Write a TunaNet, and return a function that runs it. Its first two outputs are no solvers."""
    document, forward = tower(len(FEATURES), 2 + len(SOLVERS), seed, keras=2)
    stats = {
        split: {
            "features": {"mean": dict.fromkeys(FEATURES, mean), "std": dict.fromkeys(FEATURES, 0.5)}
        }
        for split, mean in (("overall", 1), ("test", 2))
    }
    stats["test"]["features"]["std"]["Inp_0"] = 8
    metadata = {
        "gpu": {"num_cu": "304"},
        "num_inputs": len(FEATURES),
        "num_outputs": 2 + len(SOLVERS),
        "num_solvers": len(SOLVERS),
        "conv_params_used_as_features": FEATURES,
        "encodings": {
            "Direction": {"B": 0, "W": 1, "F": 2},
            "Precision": {"BF16": 0, "FP32": 1, "FP16": 2},
            "solver": {name: index for index, name in reversed(list(enumerate(SOLVERS)))},
        },
        "stats": stats,
    }
    save(folder / f"{arch}.tn.model", document)
    save(folder / f"{arch}_metadata.tn.model", metadata | changes)
    return forward


def two_tower_metadata(solver=FWD):
    params = OUTPUT_PARAMS.split()
    direction_letter = solver.removeprefix("ConvHipImplicitGemmGroup")[0]
    layouts = {"NCHW": 0, "NHWC": 1}
    return {
        "gpu": {"num_cu": 304, "arch": "gfx942"},
        "solver_name": solver,
        "input_params": INPUT_PARAMS,
        "output_params": params,
        "encodings": {
            "inputs": dict.fromkeys(("in_layout", "fil_layout", "out_layout"), layouts)
            | {"precision": {"BF16": 0, "FP16": 1, "FP32": 2}},
            "outputs": {
                "0_name": {"Plain": 0, "Varying": 1},
                "3_Spec": {"Default": 0, "Gemm<Padded, CRR>": 1},
                "5_Version": {"Version:v1": 0, "Version:v2": 1},
            },
        },
        "decodings": {"outputs": {}},
        "constants": {
            "inputs": {"spatial_dim": "2", "in_d": "1", "bias": "0", "direction": direction_letter},
            "outputs": {"7_Load": "256"},
        },
        "kernel_str_mapping": {
            "Plain": {str(i): params[i] for i in (3, 0, 1, 2)},
            "Unnamed": {str(i): params[i] for i in (0, 1)},
            "Split": {"0": "0_name", "1": "1_BlockSize", "2": "6_SplitK"},
            "Varying": {str(i): params[i] for i in (0, 2, 3, 4, 5, 6)},
        },
        "conditional_layouts": {
            "Varying": {
                "base_param_count": 3,
                "conditional_params": {
                    "Groups": {"kind": "present_if_gt_one", "base_index": 3},
                    "Version": {"kind": "inline_after_optionals", "base_index": 3},
                    "SplitK": {"kind": "appended_suffix"},
                },
                "packed_params": {
                    "Both": {"index": 0, "codec": "tile_load_math_lm", "outputs": ["Load", "Math"]}
                },
            }
        },
        "missing_value_token": -1.0,
    }


def write_two_tower(folder, arch="gfx942", solver=FWD, *, seed=0, engineered=False, **changes):
    """Write a two-tower set, and return a function that runs each of its two encoders.

    `changes` replace keys of the metadata, and a value of None removes its key.
    """
    towers = [tower(width, 4, [seed, width]) for width in ((43, 21) if engineered else (20, 8))]
    metadata = two_tower_metadata(solver) | changes
    metadata = {key: value for key, value in metadata.items() if value is not None}
    parts = ("input_encoder", "kernel_config_encoder", "metadata")
    for part, document in zip(parts, (towers[0][0], towers[1][0], metadata), strict=True):
        save(folder / f"{arch}_{solver}_{part}.tn.model", document)
    return towers[0][1], towers[1][1]
