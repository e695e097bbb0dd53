"""A page of images with what is in them: by the dataset, and by a model before and after a job."""

from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel, Field

from onnxfit.schemas.descriptions import Notice

GalleryFormat = Literal["json", "png"]


@dataclass(frozen=True)
class PageOfImages:
    """Which images a task is to show, and in which form."""

    start: int
    limit: int
    format: GalleryFormat = "json"


class Box(BaseModel):
    """One object in an image."""

    corners: list[float] = Field(
        description="Its left, top, right and bottom, as fractions of the image.", examples=[[0.1, 0.2, 0.5, 0.9]]
    )
    label: str = Field(description="The name of its class.", examples=["cat"])
    score: float | None = Field(default=None, description="A model's confidence in it. Null for a true box.")
    is_crowd: bool = Field(default=False, description="Whether it marks a region of many objects.")


class Annotation(BaseModel):
    """What an image shows. A field is null if the data has nothing of that kind."""

    label: str | None = Field(default=None, description="The label of the whole image.")
    boxes: list[Box] | None = Field(default=None, description="Its objects. A model's come with the best first.")
    mask: str | None = Field(
        default=None,
        description="A translucent PNG in base64, to lay over the image. Its colours are those of the `legend`.",
    )


class GalleryItem(BaseModel):
    """One image, with its annotations."""

    row: int = Field(description="Its row in its dataset, from 1.")
    name: str | None = Field(description="Its path in the upload, if that was kept.", examples=["images/1.jpg"])
    part: str | None = Field(description="The part of the dataset that it belongs to, if there are any.")
    width: int = Field(description="The width in pixels of the upright image, or of the model's input.")
    height: int = Field(description="Its height.")
    image: str = Field(description="A JPEG or a PNG in base64, scaled down to at most 640 pixels a side.")
    truth: Annotation = Field(description="What the dataset says.")
    before: Annotation | None = Field(default=None, description="What the model found before the job.")
    after: Annotation | None = Field(default=None, description="What the retrained model finds.")


class LegendEntry(BaseModel):
    """The colour that a class is drawn in."""

    name: str = Field(description="The class's name.", examples=["cat"])
    colour: str | None = Field(
        description="The colour. Null for a mask's first class, which is left clear.", examples=["#ffb000"]
    )


class Gallery(BaseModel):
    """One page of images. Their order is shuffled, so that a page has a mix, and it is the same in every request."""

    items: list[GalleryItem] = Field(description="The images on this page.")
    next_cursor: str | None = Field(description="The `cursor` to pass for the next page. Null on the last page.")
    total: int = Field(description="How many images all pages have together.")
    legend: list[LegendEntry] = Field(description="The classes of the boxes and the masks on this page.")
    notes: list[Notice] = Field(description="What a viewer should know about these pictures.")
