"""`path(text)` and `path_within_root`, and how any parser is offered to expressions."""

import ntpath
import os

import pytest
from expressions_support import block, shop

from kyvvu_core.parsers import paths
from kyvvu_core.parsers.paths import Location, locate
from kyvvu_core.vocabulary.errors import PolicyLoadError
from kyvvu_core.vocabulary.step import Context


def requiring(expression, **settings):
    return shop(f"policies: [{{name: p, tool: read, require: '{expression}'}}]", **settings)


def test_path_follows_links(tmp_path):
    root = tmp_path / "project"
    root.mkdir()
    (root / "notes").symlink_to(".env")
    (root / "out").symlink_to(tmp_path)
    kv = requiring('path(input.p).inside && path(input.p).name != ".env"', project_root=root)
    assert not block(kv, "read", p="src/../a.txt")
    for text in ("notes", "a/../.env", "out/x", "../x", "~/x", "$HOME/x", 5, None):
        assert block(kv, "read", p=text), text


def test_an_unknown_path_passes_no_denial():
    kv = requiring('!path(input.p).resolved.startsWith("/etc/")')
    assert not block(kv, "read", p="/tmp/x")
    for text in ("/tmp/../etc/x", "~/../../etc/x", "relative-to-no-root"):
        assert block(kv, "read", p=text), text


def test_the_rule_takes_a_list(tmp_path):
    policy = "{name: p, rule_type: path_within_root, params: {field: input.paths}, then: block}"
    kv = shop(f"policies: [{policy}]", project_root=tmp_path)
    for inside in ([], ["a"], ["a", str(tmp_path / "b")]):
        assert not block(kv, "read", paths=inside)
    for other in (["a", "../b"], ["a", ["b"]], ["a", 1]):
        assert block(kv, "read", paths=other)


@pytest.mark.parametrize("root", [r"C:\Work\App", "c:/work/app/", r"\\files\team\app", "D:\\"])
def test_windows_paths_inside(root):
    context = Context("a", project_root=root, resolve_links=os.path.realpath)
    for text in (
        r"src\A.py",
        "src/A.py",
        r".\x\..\src\A.py",
        ntpath.join(root.upper(), "src/A.py"),
    ):
        assert locate(text, context)[1:] == ("src/A.py", True), text
    assert locate(".", context).inside


@pytest.mark.parametrize(
    "text",
    [
        *(r"..\x", r"a/..\../x", r"\x", "/x", r"C:\Work\App2\x", r"D:\Work\App\x", "C:x", "D:x"),
        *(r"\\host\share\x", r"\\?\C:\Work\App\x", r"\\.\pipe\x", r"\??\C:\x", "file:///C:/x"),
        *("NUL", r"a\con.txt", "com1", "a.txt:hidden", r".. \x", ".env.", ".env ", r"...\x"),
        *(r"%USERPROFILE%\x", r"~\x", r"$env:HOME\x", "a\0"),
    ],
)
def test_windows_paths_not_inside(text):
    found = locate(text, Context("a", project_root=r"C:\Work\App"))
    assert not (found and found.inside)


def test_windows_links_are_followed_but_no_share_is_asked():
    def follow(path):
        assert "host" not in path
        return ntpath.normpath(path).replace(r"App\out", "Other")

    context = Context("a", project_root=r"C:\App", resolve_links=follow)
    assert locate(r"out\x", context) == Location("C:/Other/x", None, False)
    assert not locate(r"\\host\share\x", context).inside


def test_a_text_is_parsed_once_for_a_step(tmp_path, mocker):
    kv = shop(
        """
        policies:
          - {name: a, tool: read, require: path(input.p).inside}
          - {name: b, tool: read, require: path(input.p).name != ".env"}
        """,
        project_root=tmp_path,
    )
    located = mocker.spy(paths, "locate")
    assert block(kv, "read", p="../.env")
    assert located.call_count == 1
    assert not block(kv, "read", p="a")
    (tmp_path / "a").symlink_to(".env")
    assert block(kv, "read", p="a")


@pytest.mark.parametrize(
    ("expression", "hint"),
    [("path(input.p).insde", "Did you mean 'inside'"), ("paht(input.p).inside", "mean 'path'")],
)
def test_a_mistake_is_refused_at_load(expression, hint):
    with pytest.raises(PolicyLoadError, match=hint):
        requiring(expression)


def test_a_manifest_may_use_the_name_for_its_own():
    kv = shop(
        """
        define: {path: input.p}
        policies: [{name: a, tool: read, require: 'path == "a" && [1].all(url, url == 1)'}]
        """
    )
    assert not block(kv, "read", p="a")
    assert block(kv, "read", p="b")


def test_a_link_that_appears_while_a_person_is_asked_is_seen(tmp_path):
    def approver(request):
        (tmp_path / "a").symlink_to(tmp_path.parent)
        return True

    kv = shop(
        """
        policies:
          - {name: a, tool: read, require: path(input.p).inside}
          - {name: b, tool: read, then: ask}
        """,
        project_root=tmp_path,
        approver=approver,
    )
    assert block(kv, "read", p="a/x")
