def slugify(title):
    return title.strip().lower().replace(" ", "-")
