from repro.models.base import check_models

__all__ = ["check_models"]
