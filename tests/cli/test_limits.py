import pytest
import torch
from click.testing import CliRunner
from monai.data import MetaTensor

from diffoseg import DiffosegError
from diffoseg.cli.main import cli
from diffoseg.config import Config, read_settings
from diffoseg.transforms import Resampled
from diffoseg.utils.console import log
from diffoseg.utils.yaml_text import MAX_SETTINGS_BYTES


def settings(tmp_path, text):
    (tmp_path / "s.yaml").write_text(text)
    return Config().updated(read_settings(tmp_path / "s.yaml"), source="s.yaml")


def test_yaml_keeps_names_as_typed_and_numbers_decimal(tmp_path):
    text = "seed: 010\ndata: {raters: [010, 1.10, NO, 1:30, 2020-01-02], task: 010, exif: no}"
    config = settings(tmp_path, text + "\ndata.series: 0x1F")
    assert config.data.raters == ("010", "1.10", "NO", "1:30", "2020-01-02")
    assert (config.seed, config.data.task, config.data.exif) == (10, 10, False)
    assert config.data.series == "0x1F"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("#" * (MAX_SETTINGS_BYTES + 1), "limit of 1 MiB"),
        ("a: &a [*a, *a]", "limit of 100,000 values"),
        ("a: " + "[" * 2000, "nested too deeply"),
        ("train: {minutes: 1}\ntrain.minutes: 2", "two values"),
    ],
    ids=["bytes", "aliases", "depth", "twice"],
)
def test_a_config_past_a_limit_is_refused(tmp_path, text, words):
    with pytest.raises(DiffosegError, match=words):
        settings(tmp_path, text)


def test_no_option_of_any_command_silently_drops_a_value():
    for name in cli.list_commands(None):
        for option in cli.get_command(None, name).params:
            if option.param_type_name == "option" and not (option.multiple or option.is_flag):
                result = CliRunner().invoke(cli, [name, option.opts[0], "1", f"{option.opts[0]}=2"])
                assert f"{option.opts[0]} is given 2 times" in result.output
    result = CliRunner().invoke(cli, ["check", ".", "--set=data.task=1", "--set=data.task=2"])
    assert "given two values" in result.output


@pytest.mark.parametrize(("mm", "warned"), [(0.1, True), (0.5, False), (2, False), (5, True)])
def test_a_far_spacing_gets_a_warning(monkeypatch, mm, warned):
    warnings = []
    monkeypatch.setattr(log, "warning", warnings.append)
    image = MetaTensor(torch.zeros(1, 40, 40), torch.diag(torch.tensor([mm, mm, 1.0, 1.0])))
    assert Resampled("image", spacing=(1, 1))({"image": image})["image"].shape[1] == 40 * mm
    assert bool(warnings) == warned


def test_a_spacing_that_would_exhaust_memory_is_refused():
    image = MetaTensor(torch.zeros(1, 64, 64), torch.diag(torch.tensor([1e3, 1e3, 1.0, 1.0])))
    with pytest.raises(DiffosegError, match="64000 x 64000 pixels"):
        Resampled("image", spacing=(1, 1))({"image": image})
