import math

import numpy as np
import pytest

from heurcache import ConvProblem, InvalidProblem, ModelCache, ModelCorrupt
from heurcache.model.recipes.two_tower_tokens import tokenize
from tests.formats.miopen import sets
from tests.formats.miopen.sets import FWD, WRW

EXPLICIT = "DeviceGroupedConvBwdWeight_Explicit_Xdl"
PROBLEM = ConvProblem((2, 8, 3, 9), (4, 4, 3, 1), 2, groups=2, dtype="bf16", layout="NHWC")


def load(folder, solver=FWD, **options):
    sets.write_two_tower(folder, "gfx942", solver, **options)
    return ModelCache([folder]).get_model("gfx942", solver)


def test_a_raw_set_scores_the_dot_product_and_ranks_the_unknown_last(tmp_path):
    encode_problem, encode_config = sets.write_two_tower(tmp_path)
    passed = ["New<1>", "Plain<64, 32, Default>", "Plain<x, 1, Default>", "Plain<64>", "Plain<64"]
    ranking = ModelCache([tmp_path]).rank("gfx942", PROBLEM, FWD, passed)
    # The output is one row high, so the stride in that axis counts as 1. BF16 is given as its
    # miopenDataType_t, which is 5, and not as its class in the metadata.
    features = [8, 3, 9, 4, 1, 5, 3, 1, 0, 0, 1, 2, 1, 1, 2, 1, 1, 1, 5, 2]
    score = encode_problem(features) @ encode_config([0, 64, 32, 0, -1, -1, -1, -1])
    assert ranking.order == [1, 0, 2, 3, 4]
    assert ranking.scores == pytest.approx([score] + [-math.inf] * 4, abs=1e-4)
    causes = ("kernel 'New'", "not a number", "has 1 values", "never closed")
    assert all(cause in why for cause, why in zip(causes, ranking.reasons[1:], strict=True))


def test_a_set_has_no_candidates_of_its_own(tmp_path):
    sets.write_two_tower(tmp_path)
    with pytest.raises(InvalidProblem, match="no candidates of its own"):
        ModelCache([tmp_path]).rank("gfx942", PROBLEM, FWD)


@pytest.mark.parametrize(
    ("instance", "tokens", "split_k"),
    [
        ("K<1, Label: v3,, Box1x1>[2]", ["K", "1", "Label:v3", "Box1x1"], None),
        ("K<256l+128m, A<b, C<d>> e>+-1", ["K", "256l+128m", "A<b,C<d>>", "e"], "-1"),
        (
            f"{EXPLICIT}<G<a, b> Size: 2, Tile: 3x4x5, BlkGemmPipelineVersion: v3>+8",
            [EXPLICIT, "G<a,b>", *"2345", "BlkGemmPipelineVersion:v3"],
            "8",
        ),
    ],
)
def test_a_name_is_cut_into_tokens(instance, tokens, split_k):
    assert tokenize(instance) == (tokens, split_k)


@pytest.mark.parametrize(
    ("instance", "row"),
    [
        ("Plain<64k, nan, Gemm<Padded,CRR>, extra>", [0, 64, -1, 1, -1, -1, -1, -1]),
        ("Plain<64, 32, Unseen>", [0, 64, 32, -1, -1, -1, -1, -1]),
        ("Unnamed<64>", [-1, 64, -1, -1, -1, -1, -1, -1]),
        ("Split<64>+-1", [-1, 64, -1, -1, -1, -1, -1, -1]),
        ("Split<64>+4", [-1, 64, -1, -1, -1, -1, 4, -1]),
        ("Varying<256l+128m, 32, Default, Version: v2>+4", [1, -1, 32, 0, -1, 1, 4, 128]),
        ("Varying<256l+128m, 32, Default, 16, Version: v1>+2", [1, -1, 32, 0, 16, 0, 2, 128]),
        ("Varying<256, 32, Default, 16, Version: v2>", [1, -1, 32, 0, 16, 1, -1, -1]),
        ("Varying<256, 32, Default>", [1, -1, 32, 0, -1, -1, -1, -1]),
    ],
)
def test_tokens_are_assigned_to_their_params(tmp_path, instance, row):
    assert load(tmp_path, WRW)._network.config.row(instance) == row


@pytest.mark.parametrize(
    ("direction", "gemm"),
    [
        ("forward", [8.74401, 4.1743873, 7.0501225, 98, 5.4444444, 0.055555556]),
        ("backward_data", [4.8598124, 6.3578423, 8.74401, 0.22222222, 0.020408163, 0.091836735]),
        ("backward_weights", [8.74401, 6.3578423, 4.8598124, 10.888889, 49, 4.5]),
    ],
)
def test_engineered_inputs_are_amds_reference_values(tmp_path, direction, gemm):
    c, k = (64, 128) if direction == "forward" else (128, 64)
    problem = ConvProblem((2, c, 56, 56), (k, c, 3, 3), padding=1, direction=direction)
    one_hots = [1, 0, 1, 0, 1, 0, 0, 0, 1]
    plain = [64, 56, 56, 128, 56, 56, 3, 3, 1, 1, 1, 1, 1, 1, 2, 1]
    rest = [19.951988, 7.8792317, 1, 0.002869898, 0.5, 0.015625, 4.0430513, 4.0430513, 4.1743873]
    expected = [*one_hots, *plain, 20.645136, *gemm, *rest, 4.8598124, 1.0986123]
    features = load(tmp_path, engineered=True)._network.features([problem])
    np.testing.assert_allclose(features[0], expected, 1e-6)


def test_an_engineered_set_derives_features_of_a_configuration(tmp_path):
    model = load(tmp_path, engineered=True)
    row = np.float32([model._network.config.row("Plain<128, 32, Unseen>")])
    one_hots, numeric = [1, 0, 0, 0, 0, 0], [128, 32, -1, -1, -1]
    derived = [0.25, 32, math.log(129), 1, -1 / 32, -1, 2, 1, 2, math.log(2)]
    np.testing.assert_allclose(
        model._network.config.features(row)[0], one_hots + numeric + derived, 1e-6
    )
    with pytest.raises(InvalidProblem, match="0_name must be a class from 0 to 1"):
        model.encode_configs(np.full((1, 8), 2))


def test_absent_compute_units_count_as_zero_with_a_warning(tmp_path, caplog):
    features = load(tmp_path, engineered=True, gpu=None)._network.features([PROBLEM])[0]
    derived = features[25:]  # Nine one-hot columns and sixteen plain ones come first.
    assert derived[8] == 0  # The outputs for each compute unit.
    assert "gpu.num_cu" in caplog.text


@pytest.mark.parametrize("engineered", [False, True])
@pytest.mark.parametrize(
    ("command", "caveat"),
    [
        ("convbfp16 -F 1 -I NHWC", None),
        ("conv -F 2", "direction"),
        ("conv -F 1 -_ 3", "spatial_dim"),
        ("convint8 -F 1", "precision"),
        ("conv -F 1 -f CHWN", "fil_layout"),
    ],
)
def test_the_domain_is_what_the_metadata_lists(tmp_path, engineered, command, caveat):
    sets.write_two_tower(tmp_path, engineered=engineered)
    ranking = ModelCache([tmp_path]).rank("gfx942", command, FWD, ["Plain<64, 32, Default>"])
    assert ranking.in_domain == (caveat is None)
    assert (caveat or "") in "".join(ranking.caveats)


def layout(**entry):
    return {"conditional_layouts": {"Plain": entry}}


REQUIRED = ("encodings", "decodings", "constants", "missing_value_token", "kernel_str_mapping")
OPTIONAL = {"kind": "present_if_gt_one"}


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        *(({key: None}, f"lacks '{key}'") for key in REQUIRED),
        ({"decodings": {}}, "decodings.outputs"),
        ({"missing_value_token": 1e40}, "missing_value_token cannot be"),
        ({"output_params": ["1_BlockSize"]}, r"widths of 43 and 21.* 20 and 1 \(raw\)"),
        ({"input_params": [*sets.INPUT_PARAMS, "moon"]}, "'moon'"),
        ({"kernel_config_derived_features": []}, "newer kind"),
        (layout(conditional_params={"A": {"kind": "odd"}}), "unknown kind 'odd'"),
        (layout(conditional_params={"A": OPTIONAL, "B": OPTIONAL}), "only one"),
        (layout(packed_params={"A": {"codec": "zip"}}), "unknown codec 'zip'"),
    ],
)
def test_bad_metadata_fails_the_load(tmp_path, changes, named):
    with pytest.raises(ModelCorrupt, match=f"metadata.tn.model: .*{named}"):
        load(tmp_path, engineered=True, **changes)
