"""Builds small documents of each format."""

import base64
import io
import json
import zipfile

GIF = base64.b64decode("R0lGODlhAQABAIAAAAAAAP///yH5BAEAAAAALAAAAAABAAEAAAIBRAA7")
WORD_NAMESPACE = 'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main"'


def build_zip(content_by_name):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, content in content_by_name.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def build_paragraph(*run_texts, style="Normal"):
    runs = "".join(f'<w:r><w:t xml:space="preserve">{text}</w:t></w:r>' for text in run_texts)
    return f'<w:p><w:pPr><w:pStyle w:val="{style}"/></w:pPr>{runs}</w:p>'


def build_docx(body_xml, other_parts=None, doctype=""):
    document = f"{doctype}<w:document {WORD_NAMESPACE}><w:body>{body_xml}</w:body></w:document>"
    return build_zip({"word/document.xml": document, **(other_parts or {})})


def build_pptx():
    """Return two slides: a title, a group, a picture and notes, and then a table and a chart."""
    from pptx import Presentation
    from pptx.chart.data import CategoryChartData
    from pptx.enum.chart import XL_CHART_TYPE

    presentation = Presentation()
    bounds = (0, 0, 100, 100)
    slide = presentation.slides.add_slide(presentation.slide_layouts[5])
    slide.shapes.title.text = "Sales <b>"
    paragraph = slide.shapes.add_group_shape().shapes.add_textbox(*bounds).text_frame.paragraphs[0]
    paragraph.text = "Total\v1200"
    footnote_mark = paragraph.add_run()
    footnote_mark.text = "1"
    footnote_mark.font._element.set("baseline", "30000")
    slide.shapes.add_picture(io.BytesIO(GIF), *bounds)
    slide.notes_slide.notes_text_frame.text = "Pause here."
    shapes = presentation.slides.add_slide(presentation.slide_layouts[6]).shapes
    for cell, text in zip(shapes.add_table(1, 2, *bounds).table.iter_cells(), ("mug", "5"), strict=True):
        cell.text = text
    chart_data = CategoryChartData()
    chart_data.categories = ["Q1", "Q2"]
    chart_data.add_series("Units", [7, 9.5])
    shapes.add_chart(XL_CHART_TYPE.LINE, *bounds, chart_data)
    buffer = io.BytesIO()
    presentation.save(buffer)
    return buffer.getvalue()


def build_pdf(text):
    """Return a one-page PDF that is valid ASCII. Its cross-reference table has to be rebuilt."""
    stream = f"BT /F1 12 Tf 10 50 Td ({text}) Tj ET"
    return f"""%PDF-1.4
1 0 obj<</Type/Catalog/Pages 2 0 R>>endobj
2 0 obj<</Type/Pages/Kids[3 0 R]/Count 1>>endobj
3 0 obj<</Type/Page/Parent 2 0 R/MediaBox[0 0 300 100]/Contents 4 0 R
/Resources<</Font<</F1<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>>>endobj
4 0 obj<</Length {len(stream)}>>stream
{stream}
endstream endobj
trailer<</Root 1 0 R>>
startxref
0
%%EOF""".encode()


def build_notebook(markdown_source, *outputs):
    cells = [
        {"cell_type": "markdown", "source": markdown_source.splitlines(keepends=True)},
        {"cell_type": "code", "source": "print(total)", "outputs": outputs},
    ]
    return json.dumps({"nbformat": 4, "cells": cells}).encode()
