"""The dashboard's routes for sheets."""

import io

import openpyxl

from shoal.jobs.server import survey
from tests.support.serving import wait_until

ROUTE = "/dashboard/sheets"


def survey_in_process(monkeypatch):
    """Saves starting a process for each upload."""
    monkeypatch.setattr("shoal.jobs.server.sheets.survey", lambda path, _, reading: survey._previews(path, reading))


def upload(served, content, name="in.csv"):
    return served.http.post(ROUTE, params={"name": name}, content=content)


def start(served, id, task, **options):
    return served.post(f"{ROUTE}/{id}/start", task={"model": served.name} | task, **options)


def record(served, id):
    return served.http.get(f"{ROUTE}/{id}").json()


def ended(served, id):
    wait_until(lambda: record(served, id)["status"] != "running", pause=0.02)
    return record(served, id)


def workbook(**sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
        for cell in (cell for row in sheet for cell in row if cell.data_type == "f"):
            cell.data_type = "s"
    book.save(file)
    return file.getvalue()
