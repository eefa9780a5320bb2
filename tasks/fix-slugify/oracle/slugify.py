import re
import unicodedata


def slugify(title):
    characters = unicodedata.normalize("NFKD", title.lower())
    words = re.findall(r"[^\W_]+", "".join(c for c in characters if not unicodedata.combining(c)))
    if not words:
        raise ValueError(f"title {title!r} has no letter or digit")
    return "-".join(words)
