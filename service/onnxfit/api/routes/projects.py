"""Tells a caller which project its key opens."""

from fastapi import APIRouter
from pydantic import BaseModel, Field

from onnxfit.api.context import Service

router = APIRouter(prefix="/v1/project", tags=["projects"])


class Project(BaseModel):
    """What a key opens."""

    name: str = Field(examples=["vision"])


@router.get("")
async def get_project(service: Service) -> Project:
    """The project that this request works in: its key's, or `default` without one."""
    assert service.database.project is not None
    return Project(name=service.database.project)
