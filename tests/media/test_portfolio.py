"""PDFs whose content is not in their own pages: portfolios, attachments and XFA forms."""

import pymupdf
import pytest

from vlm_demo.core.errors import InputError


def pdf(*texts, files=(), entries=(), **saving):
    with pymupdf.open() as document:
        for text in texts:
            document.new_page().insert_text((72, 200), text)
        for name, data in dict(files).items():
            document.embfile_add(name, data)
        for key, value in dict(entries).items():
            document.xref_set_key(document.pdf_catalog(), key, value)
        return document.tobytes(**saving)


def portfolio(files, **saving):
    return pdf("Cover", files=files, entries={"Collection": "<</View/D>>"}, **saving)


def locked(password):
    return {"user_pw": password, "encryption": pymupdf.PDF_ENCRYPT_AES_256}


XFA = {"NeedsRendering": "true", "AcroForm": "<</Fields[]/XFA[]>>"}


@pytest.fixture
def opened(reader, tmp_path):
    def write_and_open(data, password=None, reader=reader):
        (tmp_path / "a.pdf").write_bytes(data)
        return reader.open(tmp_path / "a.pdf", "a.pdf", password)

    return write_and_open


def texts(file):
    return [file.text(page) for page in range(1, file.page_count + 1)]


def test_a_portfolios_files_follow_its_cover(opened):
    inner = portfolio({"deep.pdf": pdf("Four")})
    file = opened(portfolio({"bill.pdf": pdf("One", "Two"), "Größe.pdf": inner, "a.csv": b"1,2"}))
    assert texts(file) == ["Cover", "One", "Two", "Cover", "Four"]
    assert file.picture(5, 200_000).convert("L").getextrema()[0] < 128
    assert "bill.pdf (pages 2–3), Größe.pdf (page 4), deep.pdf (page 5)." in file.notes[0]
    assert "not read: a.csv." in file.notes[1]


def test_a_file_that_cannot_be_read_is_named_and_costs_no_other(opened):
    files = {
        "shut.pdf": pdf("No", **locked("other")),
        "torn.pdf": b"%PDF-1.7 and no more",
        "form.pdf": pdf("Please wait", entries=XFA),
        "open.pdf": pdf("Yes", **locked("same")),
    }
    file = opened(portfolio(files, **locked("same")), "same")
    assert texts(file) == ["Cover", "Yes"]
    assert "shut.pdf (locked), torn.pdf (damaged), form.pdf (a dynamic XFA form)" in file.notes[1]


def test_the_limits_cover_what_a_portfolio_holds(opened, make_reader):
    reader = make_reader(file_mb=0.1, pdf_pages=3)
    file = opened(portfolio({"big.pdf": pdf("Big") + bytes(200_000)}), reader=reader)
    assert file.page_count == 1 and "big.pdf (past the limit" in file.notes[0]
    with pytest.raises(InputError, match="limit of 3 pages"):
        opened(portfolio({"long.pdf": pdf("1", "2", "3")}), reader=reader)


def test_an_ordinary_pdfs_attachments_are_named_even_in_a_branching_tree(opened):
    with pymupdf.open(stream=pdf("Invoice", files={"terms.pdf": pdf("Terms")})) as document:
        catalog, path = document.pdf_catalog(), "Names/EmbeddedFiles"
        document.xref_set_key(
            catalog, path, f"<</Kids[{document.xref_get_key(catalog, path)[1]}]>>"
        )
        file = opened(document.tobytes())
    assert texts(file) == ["Invoice"]
    assert "not read: terms.pdf." in file.notes[0]


def test_a_dynamic_form_is_refused_and_a_static_one_is_read(opened):
    with pytest.raises(InputError, match=r"a\.pdf is a dynamic XFA form.*print it to PDF"):
        opened(pdf("Please wait", entries=XFA))
    assert texts(opened(pdf("Name", entries=XFA | {"NeedsRendering": "false"}))) == ["Name"]
