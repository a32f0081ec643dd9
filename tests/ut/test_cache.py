import pytest

from tests import cache


def test_a_folder_is_filled_again_only_after_a_change_or_a_failure(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "CACHE", tmp_path / "cache")
    (source := tmp_path / "sources/deep/a.h").parent.mkdir(parents=True)
    built = []

    def build(text, flag="-O2"):
        def fill(folder):
            built.append(text + flag)
            (folder / "out").touch(exist_ok=False)
            int(text)

        source.write_text(text)
        return cache.cached("a", fill, tmp_path / "sources", flag)

    assert build("1") == build("1") != build("2") != build("2", "-O0")
    for _ in range(2):
        with pytest.raises(ValueError, match="invalid literal"):
            build("x")
    assert built == ["1-O2", "2-O2", "2-O0", "x-O2", "x-O2"]
