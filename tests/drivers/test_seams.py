"""The check of other libraries' private parts."""

import pytest

from greenpool.drivers import seams


class Library:
    def __init__(self):
        self._kept = self.method

    def method(self, first, second=None):
        return self._only_read


def require(entries, version="2.5.1", module=__name__):
    seams.require("Library", version, "2.3", "3", {module: entries})


@pytest.mark.parametrize("version", ["2.3", "2.3.0", "2.10.1", "3.9.0rc1"])
def test_a_supported_release_passes(version):
    require("require Library._kept Library.method(first, second) Library.method(first, ...)", version)


@pytest.mark.parametrize("version", ["2.2.9", "4.0.0.dev0", "unknown"])
def test_a_release_out_of_range_is_refused(version):
    with pytest.raises(ImportError, match=rf"does not support Library {version}\. Install .* from 2\.3 to 3"):
        require("", version)


@pytest.mark.parametrize(
    "entry",
    ["gone", "Gone.method", "Library._only_read", "Library.method(first)", "Library.method(second, ...)"],
)
def test_the_error_names_what_has_changed(entry):
    with pytest.raises(ImportError) as caught:
        require(entry)
    assert f"lacks {__name__}.{entry}." in str(caught.value)


def test_any_of_several_modules_will_do():
    require("Library", module=f"tests.gone|json|{__name__}")
    with pytest.raises(ImportError, match=r"lacks tests\.gone"):
        require("Library", module="tests.gone")


def test_a_tracers_wrappers_do_not_fail_the_check(monkeypatch):
    for name in ("__init__", "method"):
        monkeypatch.setattr(Library, name, lambda *args, **kwargs: None)
    require("Library._kept Library.method(first, second)")


def test_a_class_may_give_itself_another_modules_name(monkeypatch):
    monkeypatch.setattr(Library, "__module__", "json")
    require("Library._kept")
