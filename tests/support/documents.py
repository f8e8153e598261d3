"""PDFs for tests, written by hand, so that they owe nothing to the library that reads them."""

_DRAWING = "0.8 0.1 0.1 rg 100 300 400 300 re f"
REPORT = [
    "Annual report of the Herring Club\nThe club was founded in 1921 in Bergen, and meets on Tuesdays.",
    "Finances\nThe treasurer is Ingrid Solheim. The yearly fee is 340 kroner.",
    "The boat\nThe name of the boat is Silver Darling. It is kept at the north pier.",
]


def pdf(*pages):
    """Each page is its text, "" for a blank one, or None for one with only a red box."""
    objects = ["<< /Type /Catalog /Pages 2 0 R >>", "", "<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica >>"]
    for text in pages:
        lines = "".join(f"<{line.encode().hex()}> Tj T* " for line in (text or "").splitlines())
        content = _DRAWING if text is None else text and f"BT /F1 11 Tf 14 TL 50 740 Td {lines}ET"
        resources = "/MediaBox [0 0 612 792] /Resources << /Font << /F1 3 0 R >> >>"
        objects.append(f"<< /Type /Page /Parent 2 0 R {resources} /Contents {len(objects) + 2} 0 R >>")
        objects.append(f"<< /Length {len(content)} >>\nstream\n{content}\nendstream")
    kids = " ".join(f"{number} 0 R" for number in range(4, len(objects), 2))
    objects[1] = f"<< /Type /Pages /Kids [{kids}] /Count {len(pages)} >>"
    file, table = "%PDF-1.4\n", ""
    for number, body in enumerate(objects, 1):
        table += f"{len(file):010} 00000 n \n"
        file += f"{number} 0 obj\n{body}\nendobj\n"
    size = len(objects) + 1
    trailer = f"trailer\n<< /Size {size} /Root 1 0 R >>\nstartxref\n{len(file)}\n%%EOF\n"
    return f"{file}xref\n0 {size}\n0000000000 65535 f \n{table}{trailer}".encode()
