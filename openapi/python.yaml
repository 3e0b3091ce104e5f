# For openapi-python-client.
project_name_override: millrace-client
package_name_override: millrace_client
literal_enums: true
post_hooks:
  # The generator uses `Unset` without importing it, for a route that takes two kinds of body.
  - >-
    python3 -c "import pathlib;
    [it.write_text(it.read_text().replace('types import Response, UNSET', 'types import Response, UNSET, Unset'))
    for it in pathlib.Path().rglob('api/*/*.py')]"
  - ruff check --fix-only .
  - ruff format .
