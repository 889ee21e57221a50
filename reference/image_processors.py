"""The source's image processor. This imports torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers.models.auto.image_processing_auto import AutoImageProcessor
from transformers.utils import is_torchvision_available

from ..core.documents import read_json
from ..core.source import FolderFiles


def image_processor(folder: Path) -> Any:
    files = FolderFiles(folder)
    settings = read_json(files, "processor_config.json").get("image_processor")
    settings = settings or read_json(files, "preprocessor_config.json")
    if settings.get("image_processor_type") == "Inkling2ImageProcessor" and not is_torchvision_available():
        return InklingCells(settings)
    return AutoImageProcessor.from_pretrained(folder)


@dataclass(frozen=True)
class InklingCells:
    """transformers has this one only for torchvision. It pads, norms, and cuts into cells."""

    settings: Mapping[str, Any]

    def __call__(self, images: Any, return_tensors: str) -> dict[str, Any]:
        cell = self.settings.get("size", {}).get("height", 40)
        pixels = np.asarray(images, np.float32)
        pixels = np.pad(
            pixels, [*((0, -side % cell) for side in pixels.shape[:2]), (0, 0)], constant_values=-1
        )
        mean, deviation = (np.float32(self.settings.get(key, 0.5)) for key in ("image_mean", "image_std"))
        rows, columns = (side // cell for side in pixels.shape[:2])
        cells = ((pixels / 255 - mean) / deviation).reshape(rows, cell, columns, cell, 3).swapaxes(1, 2)
        return {
            "pixel_values": torch.from_numpy(cells.reshape(-1, cell, cell, 3)),
            "image_grid_thw": torch.tensor([[1, rows, columns]]),
        }
