import tomllib

import pytest

from tests.manual.write_reference import PAGES, page
from tests.support.runs import ROOT


@pytest.mark.parametrize("name", PAGES)
def test_a_generated_page_is_up_to_date(name):
    assert (ROOT / "docs/reference" / name).read_text() == page(name), "Run `make reference`."


def test_every_page_is_in_the_sites_navigation():
    def listed(entry):
        children = entry.values() if isinstance(entry, dict) else entry
        return [entry] if isinstance(entry, str) else [name for child in children for name in listed(child)]

    navigation = tomllib.loads((ROOT / "zensical.toml").read_text())["project"]["nav"]
    assert sorted(listed(navigation)) == sorted(str(p.relative_to(ROOT / "docs")) for p in ROOT.glob("docs/**/*.md"))
