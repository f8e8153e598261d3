"""Pictures that the tests draw."""

import base64
import io

from PIL import Image, ImageDraw


def draw(name):
    """A strip is one row of tiles, which keeps the tests short."""
    image = Image.new("RGB", {"circle": (400, 96), "squares": (90, 380), "page": (640, 480)}[name], "white")
    pen = ImageDraw.Draw(image)
    if name == "circle":
        pen.ellipse((160, 8, 240, 88), "red")
    elif name == "squares":
        for top, colour in ((30, "blue"), (160, "green"), (290, "black")):
            pen.rectangle((15, top, 75, top + 60), colour)
    else:
        pen.polygon([(320, 60), (120, 420), (520, 420)], "orange")
    return image


def encoded(image, format="PNG", **options):
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def as_base64(image):
    return base64.b64encode(image if isinstance(image, bytes) else encoded(image)).decode()


def question(text, *images, detail="auto"):
    urls = [image if isinstance(image, str) else f"data:image/png;base64,{as_base64(image)}" for image in images]
    parts = [{"type": "image_url", "image_url": {"url": url, "detail": detail}} for url in urls]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]
