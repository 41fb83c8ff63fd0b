"""Small PDFs with text on their pages."""

import base64
import io

from pypdf import PdfWriter
from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject


def _names(**entries):
    return DictionaryObject(
        {
            NameObject(f"/{key}"): NameObject(value) if isinstance(value, str) else value
            for key, value in entries.items()
        }
    )


def pdf(*pages, password=None, repeat=1):
    writer = PdfWriter()
    for text in pages:
        page = writer.add_blank_page(300, 200)
        font = _names(Type="/Font", Subtype="/Type1", BaseFont="/Helvetica")
        page[NameObject("/Resources")] = _names(Font=_names(F1=font))
        content = DecodedStreamObject()
        content.set_data(f"BT /F1 12 Tf 20 100 Td ({text}) Tj ET\n".encode() * repeat)
        page.replace_contents(content.flate_encode())
    if password is not None:
        writer.encrypt(password, "owner", algorithm="AES-128")
    file = io.BytesIO()
    writer.write(file)
    return file.getvalue()


def pdf_base64(*pages, **options):
    return base64.b64encode(pdf(*pages, **options)).decode()
