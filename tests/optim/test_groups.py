import pytest

from tests.helpers.slab_groups import GOLDEN, group_of
from twinspec.optim import AUTO_RULES, SLAB_RULES, GroupRules, Rule, plan_groups

MODEL = [f"layer{n}.{part}.up.weight" for n in (10, 1, 2) for part in ("mlp", "attn")] + [
    "embed.weight"
]


def plan(names=MODEL, rules=AUTO_RULES, **keys):
    return plan_groups(dict.fromkeys(names, (2, 2)), rules, **keys)


def test_the_golden_names_get_their_groups_and_one_role_has_no_decay():
    groups = plan(GOLDEN, SLAB_RULES)
    assert group_of(groups) == GOLDEN
    assert [group.name for group in groups if not group.decays] == [
        "slab1/vattn_gqk",
        "slab10/vattn_gqk",
    ]


def test_groups_come_shared_first_in_the_rules_order_with_numbers_as_numbers():
    names = [
        *GOLDEN,
        "container.route_layers.9.w",
        "container.route_layers.1.w",
        "container.route_skip_heads.0.w",
    ]
    ordered = [group.name for group in plan(reversed(names), SLAB_RULES)]
    assert ordered[:2] == ["shared/input_norm", "shared/input_kan"]
    assert [name.removeprefix("shared/container_") for name in ordered if "container" in name] == [
        *("layer_1", "layer_2", "layer_10", "layer_skip_1", "alpha", "state_frozen")
    ]
    assert [name.removeprefix("slab1/") for name in ordered if not name.startswith("shared")] == [
        *(
            "norm",
            "scan",
            "gating",
            "projection",
            "conv",
            "vattn_gqk",
            "vattn",
            "xmem",
            "dsl",
            "readout",
        ),
        *("predictor", "bank_other", "slab_other", "slab2/conv", "slab10/vattn_gqk"),
    ]


def test_several_stacks_are_named_and_a_bare_sequential_is_none():
    groups = plan(
        ["m.vision.encoder.layers.0.attn.w", "m.language.layers_3.mlp.w", "m.projector.0.weight"],
        lr_scales={"vision": 0.1},
    )
    assert [(group.name, group.lr_scale) for group in groups] == [
        ("shared/mlp", 1),
        ("language.slab3/mlp", 1),
        ("vision.slab0/attn", 0.1),
    ]


def test_matching_scales_multiply_and_a_prefix_splits_only_what_it_cuts():
    scales = {"attn": 2, "slab1": 3, "slab1/attn": 5, "layer1.attn.down": 7, "layer2": 11}
    groups = plan(
        [*MODEL, "layer1.attn.down.weight"], lr_scales=scales, warmup={"attn": 5, "slab2": 9}
    )
    assert [(g.name, g.lr_scale, g.warmup) for g in groups] == [
        ("shared/embedding", 1, 0),
        ("slab1/attn", 30, 5),
        ("slab1/attn@layer1.attn.down", 210, 5),
        ("slab1/mlp", 3, 0),
        ("slab2/attn", 22, 9),
        ("slab2/mlp", 11, 9),
        ("slab10/attn", 2, 5),
        ("slab10/mlp", 1, 0),
    ]


def test_freezing_matches_whole_segments_and_overlaps_take_the_later_step():
    frozen = {"layer1.mlp.up.weight", "layer2.mlp.up.weight"}
    groups = plan(freeze={"layer1": 5, "attn": 3, "embed": None}, frozen=frozen)
    assert {group.name: group.thaw_steps for group in groups} == {
        "slab1/attn": (5,),
        "slab1/mlp": (5,),
        "slab2/attn": (3,),
        "slab10/attn": (3,),
        "slab10/mlp": (0,),
    }


def test_any_other_key_is_a_pattern_and_a_role_stays_a_role():
    names = [f"layers.{i}.attn.q.lora_{x}.weight" for i in (0, 1) for x in "AB"]
    groups = plan(
        [*names, "layers.0.attn.bias"],
        lr_scales={"lora_B": 16, "attn": 2},
        warmup={"1.**.lora_*": 5},
    )
    assert [(g.name, g.role, g.lr_scale, g.warmup) for g in groups] == [
        ("slab0/attn", "attn", 2, 0),
        ("slab0/attn@lora_B", "attn", 32, 0),
        ("slab0/bias", "bias", 1, 0),
        ("slab1/attn", "attn", 2, 5),
        ("slab1/attn@lora_B", "attn", 32, 5),
    ]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"lr_scales": {"atn": 2}}, "lr_scales has the key 'atn'.*did you mean 'attn'"),
        ({"warmup": {"slab3": 2}}, "warmup has the key 'slab3'"),
        ({"lr_scales": {"attn": -1}}, "'attn': -1"),
        ({"warmup": {"attn": 0.1}}, "whole number of steps"),
        ({"freeze": {"layer": 5}}, "'layer', which matches no parameter"),
        ({"freeze": {r"layer\d": 5}}, "no regular expression"),
        ({"freeze": {"*": None}}, "every parameter is frozen"),
        ({"rules": GroupRules([Rule("atention", "attn")])}, "'atention' matches no parameter"),
    ],
)
def test_a_bad_key_or_pattern_is_named(keys, message):
    with pytest.raises(ValueError, match=message):
        plan(**keys)


TOML = """# café
slab = "layer#"
no_decay = ["rest"]

[[rules]]
pattern = "{attn,mlp}.*.weight$"
role = "matrix"

[[rules]]
pattern = "*"
role = "rest"
"""


@pytest.mark.parametrize(
    "text", [TOML, "\ufeff" + TOML.replace("\n", "\r\n")], ids=["plain", "Windows"]
)
def test_a_rules_file_reads_as_its_python_form(tmp_path, text):
    (path := tmp_path / "rules.toml").write_bytes(text.encode())
    rules = GroupRules.from_toml(path)
    table = [Rule("{attn,mlp}.*.weight$", "matrix"), Rule("*", "rest")]
    assert rules == GroupRules(table, slab="layer#", no_decay=["rest"])
    assert [(g.name, g.decays) for g in plan(rules=rules)][:2] == [
        ("shared/rest", False),
        ("slab1/matrix", True),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TOML.replace('"layer#"', "layer"), "line 2"),
        (
            TOML.replace('role = "rest"', 'rol = "rest"'),
            "rule 2: the key 'rol' is unknown; did you mean 'role'",
        ),
        (TOML.replace('role = "matrix"', ""), "rule 1: the key 'role' is missing"),
        (TOML.replace('["rest"]', '"rest"'), "no_decay is 'rest'; expected list"),
        (TOML.replace('["rest"]', '["rst"]'), "no_decay has 'rst'.*did you mean 'rest'"),
        (TOML.replace("layer#", "layer"), "needs a #"),
        (TOML.replace('"*"', '"' + "*a" * 9 + '"'), "past the limit"),
        (TOML + "order = []", "put it above the first"),
        ("", "the key 'rules' is missing"),
        ("a = " + "[" * 5000, "nested too deeply"),
        ("#" * (2 << 20), "larger than the limit"),
        (TOML.encode("cp1252"), "not UTF-8"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_a_bad_rules_file_is_explained(tmp_path, content, message):
    (path := tmp_path / "rules.toml").write_bytes(
        content if isinstance(content, bytes) else content.encode()
    )
    with pytest.raises(ValueError, match=f"rules.toml: .*{message}"):
        GroupRules.from_toml(path)


def test_spaces_in_a_choice_are_ignored_and_a_choice_that_matches_nothing_is_named():
    shapes = {f"layers.0.attn.{name}_proj.weight": (2, 2) for name in "qkv"}
    (group,) = plan_groups(shapes, AUTO_RULES, freeze={"{q_proj, k_proj }": None})
    assert group.param_names == ("layers.0.attn.v_proj.weight",)
    with pytest.warns(UserWarning, match="the choice 'kproj' matches no parameter"):
        plan_groups(shapes, AUTO_RULES, freeze={"{q_proj,kproj}": None})
