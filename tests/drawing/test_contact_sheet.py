from PIL import Image

from onnxfit.drawing.annotations import Legend, encoded
from onnxfit.drawing.contact_sheet import contact_sheet
from onnxfit.schemas.galleries import Annotation, Gallery, GalleryItem


def sheet_with(name, corners=(0.1, 0.1, 0.9, 0.9)):
    legend = Legend()
    truth = Annotation(boxes=[legend.box(corners, name)])
    image = encoded(Image.new("RGB", (8, 8)))
    item = GalleryItem(row=1, name=None, part=None, width=8, height=8, image=image, truth=truth)
    return contact_sheet(Gallery(items=[item], next_cursor=None, total=1, legend=legend.entries(), notes=[]))


def test_names_in_any_script_can_be_read():
    assert sheet_with("grün\nжд") == sheet_with("grun zhd")
    assert sheet_with("猫") != sheet_with("犬")


def test_a_box_that_is_inside_out_or_endless_is_still_drawn():
    assert sheet_with("a", (float("inf"), 1, float("nan"), -3)) == sheet_with("a", (0, 0, 1, 1))
