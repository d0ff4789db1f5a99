import dataclasses
import json
import math

import pytest

import kernel_lib as kl

FIELD_NAMES = [field.name for field in dataclasses.fields(kl.OrderConfig)]


def get_other_value(default):
    """Return a valid value that differs from `default`."""
    if isinstance(default, str):
        return "Transcript:"
    if isinstance(default, int):
        return default + 1
    return default / 2 or 0.5


@pytest.mark.parametrize("name", FIELD_NAMES)
def test_every_field_is_settable_in_every_form(name):
    defaults = dataclasses.asdict(kl.OrderConfig())
    value = get_other_value(defaults[name])
    for given in (kl.OrderConfig(**{name: value}), {name: value}, f"{name}={value}", json.dumps({name: value})):
        config = kl.OrderConfig.parse(given)
        assert dataclasses.asdict(config) == defaults | {name: value}
        assert type(getattr(config, name)) is type(defaults[name])


@pytest.mark.parametrize("name", FIELD_NAMES)
def test_every_field_refuses_none_and_nan(name):
    for value in (None, math.nan, [1]):
        with pytest.raises(kl.SetupError, match=f"{name} must be"):
            kl.OrderConfig.parse({name: value})


@pytest.mark.parametrize("given", [None, "None", "null", "", {}, "{}"])
def test_empty_config_gives_the_defaults(given):
    assert kl.OrderConfig.parse(given) == kl.OrderConfig()


def test_string_form_accepts_several_fields_and_spaces():
    config = kl.OrderConfig.parse(" max_beam_width = 8,learning_rate=1e-3, prompt_header=a=b, ")
    assert config == kl.OrderConfig(max_beam_width=8, learning_rate=0.001, prompt_header="a=b")


def test_json_form_preserves_commas_and_whitespace():
    assert kl.OrderConfig.parse('{"prompt_header": "Hi, you:\\n\\n "}').prompt_header == "Hi, you:\n\n "


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_beam_width", 0),
        ("max_beam_width", 2.5),
        ("max_beam_width", True),
        ("max_beam_width", "wide"),
        ("negative_count", -1),
        ("learning_rate", 0),
        ("learning_rate", math.inf),
        ("same_speaker_penalty", -0.1),
        ("beam_weight", 1.01),
        ("reserved_time_fraction", 1),
        ("min_avg_log_prob", -math.inf),
        ("prompt_header", 7),
    ],
)
def test_invalid_value_is_refused_by_name(name, value):
    with pytest.raises(kl.SetupError, match=f"{name} must be .*, not {value!r}"):
        kl.OrderConfig(**{name: value})


@pytest.mark.parametrize("given", [{"max_beam_widht": 4}, "max_beam_widht=4", '{"MAX_BEAM_WIDTH": 4}'])
def test_misspelt_field_is_refused_with_a_suggestion(given):
    with pytest.raises(kl.SetupError, match=r"has no field .* Use one of max_beam_width"):
        kl.OrderConfig.parse(given)


@pytest.mark.parametrize("given", ["max_beam_width", "max_beam_width: 4", '{"max_beam_width": 4', 4, [("a", 1)]])
def test_malformed_config_is_refused(given):
    with pytest.raises(kl.SetupError, match="CONFIG must be"):
        kl.OrderConfig.parse(given)


def test_config_is_immutable_and_override_copies():
    config = kl.OrderConfig(lora_rank=4)
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.lora_rank = 8
    assert config.override({"negative_count": "3"}) == kl.OrderConfig(lora_rank=4, negative_count=3)
    assert config == kl.OrderConfig(lora_rank=4)


def test_get_values_covers_a_group_and_the_earlier_stages():
    values = kl.OrderConfig(pair_temperature=3).get_values(kl.PairConfig)
    assert values["pair_temperature"] == 3
    assert "padding_frames" in values
    assert "max_beam_width" not in values


def test_misspelt_papermill_parameter_is_refused():
    defaults = 'OUTPUT = "a"\nBUDGET_S = 600  # seconds'
    kl.check_parameters(["", defaults, "# Parameters\nBUDGET_S = 60\n", "mine = 1"])
    with pytest.raises(kl.SetupError, match=r"BUDGET\. Use one of OUTPUT, BUDGET_S"):
        kl.check_parameters(["", defaults, "# Parameters\nBUDGET = 60\n"])


def test_parse_flag_reads_papermill_strings():
    assert [kl.parse_flag("FLAG", value) for value in (True, "true", "false", 0)] == [True, True, False, False]
    with pytest.raises(kl.SetupError, match="FLAG must be"):
        kl.parse_flag("FLAG", "maybe")
