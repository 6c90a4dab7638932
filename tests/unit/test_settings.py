"""Reading the `OMNIDIST_*` variables."""

import pytest

import omnidist
from omnidist.cluster.detect import detect
from omnidist.system.settings import Settings, read_settings


def test_defaults_and_the_two_timeout_variables():
    assert read_settings({"OMNIDIST_TIMEOUT": ""}) == Settings("auto", 10800, 60, 30, False, False)
    assert read_settings({"DIST_TIMEOUT_MINUTES": "2"}).timeout == 120
    assert read_settings({"DIST_TIMEOUT_MINUTES": "2", "OMNIDIST_TIMEOUT": "0.5"}).timeout == 0.5


def test_settings_are_taken_as_people_type_them():
    typed = {"TRANSPORT": "GLOO\r", "STRICT": " 1", "TRACE": "On ", "GRACE": "0", "TIMEOUT": " "}
    settings = read_settings({f"OMNIDIST_{name}": value for name, value in typed.items()})
    assert settings == Settings("gloo", 10800, 60, 0, True, True)
    assert detect({"OMNIDIST_LAUNCHER": " None", "RANK": "1", "WORLD_SIZE": "2"}) == detect({})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("OMNIDIST_TRANSPORT", "mpi"),
        ("OMNIDIST_TIMEOUT", "soon"),
        ("OMNIDIST_TIMEOUT", "0"),
        ("OMNIDIST_TIMEOUT", "nan"),
        ("DIST_TIMEOUT_MINUTES", "-1"),
        ("OMNIDIST_STALL_WARNING", "1m"),
        ("OMNIDIST_GRACE", "-1"),
        ("OMNIDIST_STRICT", "maybe"),
        ("OMNIDIST_TRACE", "2"),
    ],
)
def test_a_bad_setting_is_named(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    for start in omnidist.init, lambda: omnidist.fork(2):
        with pytest.raises(ValueError, match=f"{name} .*{value}"):
            start()
