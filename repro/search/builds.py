from repro.search.bisect import Bisected, Probed, over_images, over_versions

__all__ = ["Bisected", "Probed", "over_images", "over_versions"]
