"""Teaches zarr bfloat16 and the float8 types, under the names of Zarr's registry of extensions. It imports zarr."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from zarr.core.dtype.common import HasEndianness, HasItemSize
from zarr.core.dtype.registry import DataTypeValidationError  # its public name differs between versions
from zarr.dtype import ZDType, data_type_registry

from sharded.kernels.dtypes import ML_FLOATS

_SPECIAL = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}


@dataclass(frozen=True, kw_only=True)
class _Float(ZDType[Any, Any], HasItemSize):
    """Its name is the same in both versions of the format. A fill value is a number, a word or the bits in hex."""

    dtype: ClassVar[np.dtype]

    @property
    def item_size(self) -> int:
        return self.dtype.itemsize

    @classmethod
    def _if_named(cls, name: object) -> Self:
        if name != cls._zarr_v3_name:
            raise DataTypeValidationError(f"{name!r} is not {cls._zarr_v3_name}")
        return cls()

    @classmethod
    def from_native_dtype(cls, dtype: Any) -> Self:
        return cls._if_named(dtype.name)

    def to_native_dtype(self) -> np.dtype:
        return self.dtype

    @classmethod
    def _from_json_v2(cls, data: Any) -> Self:
        return cls._if_named(data["name"] if isinstance(data, dict) else data)

    @classmethod
    def _from_json_v3(cls, data: Any) -> Self:
        return cls._if_named(data)

    def to_json(self, zarr_format: int) -> Any:
        return {"name": self._zarr_v3_name, "object_codec_id": None} if zarr_format == 2 else self._zarr_v3_name

    def _check_scalar(self, data: object) -> bool:
        return isinstance(data, int | float | np.number | self.dtype.type)

    def cast_scalar(self, data: Any) -> Any:
        return self.dtype.type(float(data))

    def default_scalar(self) -> Any:
        return np.zeros((), self.dtype)[()]

    def from_json_scalar(self, data: Any, *, zarr_format: int) -> Any:
        if isinstance(data, str) and data.startswith("0x"):
            return np.array(int(data, 16), f"u{self.item_size}").view(self.dtype)[()]
        return self.cast_scalar(data)

    def to_json_scalar(self, data: Any, *, zarr_format: int) -> float | str:
        return _SPECIAL.get(str(number := float(data)), number)


def _class_for(dtype: np.dtype) -> type[_Float]:
    members = {"dtype": dtype, "dtype_cls": type(dtype), "_zarr_v3_name": dtype.name, "__module__": __name__}
    bases = (_Float, HasEndianness) if dtype.itemsize > 1 else (_Float,)
    return dataclass(frozen=True, kw_only=True)(type(dtype.name, bases, members))


_CLASSES = {name: _class_for(dtype) for name, dtype in ML_FLOATS.items()}
globals().update(_CLASSES)  # so that an array's metadata can be pickled


def register() -> None:
    """Those that the program or another package has registered stay."""
    for name, kind in _CLASSES.items():
        try:
            data_type_registry.get(name)
        except KeyError:
            data_type_registry.register(name, kind)
