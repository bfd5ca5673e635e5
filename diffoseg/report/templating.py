"""The reports' templates. Whatever they are given stays text."""

import jinja2


def template_named(name: str, package: str = "diffoseg.report") -> jinja2.Template:
    """From the `templates` folder of `package`. It may extend page.html, and import parts.html."""
    loaders = [jinja2.PackageLoader(each) for each in (package, "diffoseg.report")]
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader(loaders),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(name)
