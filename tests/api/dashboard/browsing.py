"""What a user does with the dashboard's pages."""

import json
import re

from onnxfit.settings import Settings
from onnxfit.store import Store
from onnxfit.store.catalog import keys
from tests.service import as_bytes

QUICK = {"epochs": 5, "optimizer": {"learning_rate": 0.05}}

_DROP = """(target, files) => {
    const dataTransfer = new DataTransfer();
    for (const [name, bytes] of files) dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
    target.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true, cancelable: true}));
}"""
# A script cannot make a folder's entry, but the browser's own file system gives real ones.
_DROP_FOLDER = """async (target, files) => {
    const {root} = await new Promise((resolve, reject) => webkitRequestFileSystem(TEMPORARY, 1e7, resolve, reject));
    for (const [path, bytes] of files) {
        const steps = path.split("/");
        let folder = root;
        for (const step of steps.slice(0, -1))
            folder = await new Promise((done) => folder.getDirectory(step, {create: true}, done));
        const file = await new Promise((done) => folder.getFile(steps.at(-1), {create: true}, done));
        const writer = await new Promise((done) => file.createWriter(done));
        await new Promise((done) => { writer.onwriteend = done; writer.write(new Blob([new Uint8Array(bytes)])); });
    }
    const entries = await new Promise((done) => root.createReader().readEntries(done));
    const asFile = (entry) => (entry.isFile ? new Promise((done) => entry.file(done)) : entry);
    const listed = await Promise.all(entries.map(asFile));
    const dataTransfer = {files: listed, items: entries.map((entry) => ({webkitGetAsEntry: () => entry}))};
    target.dispatchEvent(Object.assign(new Event("drop", {bubbles: true}), {dataTransfer}));
}"""


def new_key(service, project):
    settings = Settings(data_dir=service.data_dir, database_url=None, storage_url=None)
    with Store(settings) as store, store.database.write() as tx:
        return keys.create(tx, project)[1]


def visit(page, address):
    """Goes to another page, and waits until all of its parts have loaded."""
    page.evaluate("() => document.querySelector('h1')?.remove()")  # so that the last page cannot pass for this one
    page.goto(f"/#{address}")
    page.wait_for_function("() => document.querySelector('h1') && !document.querySelector('.loading')")


def card(page, title):
    return page.get_by_role("region", name=title, exact=True)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def link(page, name):
    return page.get_by_role("link", name=name, exact=True)


def drop(target, files):
    target.evaluate(_DROP, [[name, list(as_bytes(content))] for name, content in files.items()])


def drop_folder(target, files):
    """`files` are by their paths, which begin with their folder's name."""
    target.evaluate(_DROP_FOLDER, [[path, list(content)] for path, content in files.items()])


def enter_key(page, secret):
    page.get_by_role("dialog").get_by_label("Key", exact=True).fill(secret)
    page.keyboard.press("Enter")


def edit_json(page, **fields):
    editor = page.get_by_label("The spec as JSON")
    if not editor.is_visible():
        page.get_by_text("The whole spec, as JSON").click()
    editor.fill(json.dumps(json.loads(editor.input_value()) | fields))


def drafted(page):
    """The spec that the first page shows."""
    return json.loads(page.get_by_label("The spec as JSON").input_value())


def rows_of(element):
    """The text of each cell in the bodies of its tables, by row."""
    return element.locator("tbody tr").evaluate_all(
        "rows => rows.map(row => [...row.cells].map(cell => cell.innerText))"
    )


def downloaded(page, control):
    """The file's name and its content."""
    with page.expect_download() as started:
        control.click()
    return started.value.suggested_filename, started.value.path().read_bytes()


def opened_job(page):
    """The id of the job whose page has opened, or is about to."""
    page.wait_for_url(re.compile(r"#/jobs/job_\w+$"))
    return page.url.rpartition("/")[2]
