"""What all HTML pages share: the template environment, embedded images and the output check."""

import base64
import io
from pathlib import Path

import jinja2
from PIL import Image

from dgdeploy.config.redaction import redact_image_path
from dgdeploy.errors import DgdeployError

_THUMBNAIL_JPEG_QUALITY = 85
_SIGNATURE_SEARCH_SIZE = 1024


def render_page(template_name: str, **variables: object) -> str:
    """Render a template of this package, with all user-supplied text escaped."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["percent"] = lambda value: "" if value is None else f"{value:.1%}"
    environment.filters["points"] = lambda fraction: f"{100 * fraction:.1f}"
    environment.filters["thousands"] = lambda count: f"{count:,}"
    environment.filters["redact_path"] = redact_image_path
    return environment.get_template(template_name).render(variables)


def encode_data_url(image: Image.Image) -> str:
    """Return `image` as a JPEG data URL."""
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=_THUMBNAIL_JPEG_QUALITY)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def check_html_suffix(path: Path) -> None:
    """Raise `DgdeployError` unless the `--out` argument `path` names an HTML file."""
    if path.suffix.lower() not in (".html", ".htm"):
        raise DgdeployError(f"--out must end in .html, got {path}.")


def check_replaceable(path: Path, signature: bytes) -> None:
    """Raise `DgdeployError` if `path` exists without `signature` in its first kilobyte."""
    if not path.exists():
        return
    if path.is_file():
        with path.open("rb") as file:
            if signature in file.read(_SIGNATURE_SEARCH_SIZE):
                return
    raise DgdeployError(
        f"{path} exists, and is not an earlier output of this command. Move it, or choose "
        "another --out."
    )
