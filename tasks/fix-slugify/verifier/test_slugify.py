import pytest


@pytest.mark.parametrize(
    ("title", "slug"),
    [
        ("Hello World", "hello-world"),
        ("  Ten tips -- and 2 more!  ", "ten-tips-and-2-more"),
        ("Crème Brûlée, à la carte", "creme-brulee-a-la-carte"),
        ("snake_case/path", "snake-case-path"),
    ],
)
def test_slug(import_as_agent, title, slug):
    assert import_as_agent("slugify").slugify(title) == slug, f"wrong slug for {title!r}"


def test_title_with_no_letters(import_as_agent):
    module = import_as_agent("slugify")
    with pytest.raises(ValueError):
        module.slugify("?!")
